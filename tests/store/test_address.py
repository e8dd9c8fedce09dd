import pytest

from dlaunch.store import StoreError
from dlaunch.store.address import StoreAddress, join_host_port, split_host_port


@pytest.mark.parametrize(
    ("url", "printed"),
    [
        ("tcp://node-0.svc:1234", "tcp://node-0.svc:1234"),
        ("node_0:1", "tcp://node_0:1"),
        ("TCP://10.0.0.1/", "tcp://10.0.0.1:29400"),
        ("[::1]", "tcp://[::1]:29400"),
        ("tcp://[fe80::1%eth0]:80", "tcp://[fe80::1%eth0]:80"),
        ("redis://host", "redis://host:6379"),
        ("REDIS://me:hunter2@[::1]:7/3", "redis://[::1]:7/3"),
        ("rediss://:hunter2@/?#@host?db=2&ssl_ca_certs=/ca.pem", "rediss://host:6379/2"),
        ("redis+sentinel://:hunter2@a,[::1]:7/jobs", "redis+sentinel://a:26379,[::1]:7/jobs"),
        ("rediss+sentinel://a/jobs/2?sentinel_password=hunter2", "rediss+sentinel://a:26379/jobs/2"),
    ],
)
def test_a_url_is_read_and_printed_in_full(url, printed):
    address = StoreAddress.parse(url)
    assert str(address) == printed
    assert "hunter2" not in repr(address)
    assert split_host_port(join_host_port(address.host, address.port)) == (address.host, address.port)


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("", "HOST:PORT"),
        ("tcp://:80", "HOST:PORT"),
        ("tcp://[::1:80", "HOST:PORT"),
        ("tcp://::1:80", "brackets"),
        ("host:http", "must be a number"),
        ("host:", "must be a number"),
        ("host:65536", "65535"),
        ("host:0", "port 0"),
        ("http://user:hunter2@host", "scheme http://"),
        ("tcp://user:hunter2@host", "no user or password"),
        ("tcp://host?token=hunter2", "no path or query"),
        ("redis://hunter2@host", "a colon comes before the password"),
        ("redis://:hunter2", "bad host or port"),
        ("redis://me:hunter2", "bad host or port"),
        ("redis://:hunter2@host:0", "bad host or port"),
        ("redis://host/hunter2", "must be a number"),
        ("redis://host/1?db=2", "twice"),
        ("redis://host?password=hunter2", "unknown or empty parameter"),
        ("redis://host:1?password=x@hunter2", "a later @"),
        ("redis://host?expiry=0", "whole seconds"),
        ("redis://:hunter2@host?ssl_ca_certs=ca.pem", "rediss://"),
        ("rediss://host?ssl_keyfile=key.pem", "give both"),
        ("redis://host?sentinel_password=hunter2", "unknown or empty parameter"),
        ("redis-sentinel://:hunter2@host#jobs", r"scheme redis-sentinel://; .* redis\+sentinel://"),
        ("redis+sentinel://:hunter2@a,b", "must name the master"),
        ("redis+sentinel://:hunter2@a,,b/jobs", "bad host or port"),
        ("redis+sentinel://a/jobs?sentinel_username=hunter2", "give both"),
        ("redis+sentinel://a/jobs?sentinel_password=x@hunter2", "a later @"),
        (None, "must be a str"),
    ],
)
def test_a_bad_url_is_explained_without_its_secrets(url, text):
    with pytest.raises(StoreError, match=text) as caught:
        StoreAddress.parse(url)
    assert "hunter2" not in str(caught.value)


def test_an_endpoint_needs_its_port():
    with pytest.raises(StoreError, match="no port"):
        split_host_port("host")
