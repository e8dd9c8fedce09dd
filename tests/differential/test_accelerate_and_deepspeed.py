"""Lines of accelerate launch, deepspeed and torch.distributed.launch give the same results here."""

import json
import sys
from pathlib import Path

from support import needs
from support.jobs import DLAUNCH
from support.sshd import Logins
from support.tools import results, same_results, script

BIN = Path(sys.executable).parent
ACCELERATE, DEEPSPEED = [BIN / "accelerate", "launch"], [BIN / "deepspeed"]
PLACE = "RANK LOCAL_RANK WORLD_SIZE CROSS_RANK CROSS_SIZE LOCAL_SIZE CUDA_VISIBLE_DEVICES"

FSDP = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
downcast_bf16: 'no'
dynamo_config: {dynamo_backend: INDUCTOR, dynamo_mode: max-autotune}
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_version: 2
  offload_params: true
parallelism_config: {parallelism_config_dp_shard_size: 4}
gpu_ids: 2,3
machine_rank: 0
main_process_ip: node0
main_process_port: 29700
mixed_precision: bf16
num_machines: 2
num_processes: 4
same_network: true
"""


def shown(found, *names):
    return [tuple(json.loads(result).get(name) for name in names) for result in found]


def test_accelerate_on_two_machines_with_an_fsdp_section(two_hosts):
    needs.package("accelerate")
    (two_hosts.folder / "fsdp.yaml").write_text(FSDP.replace("node0", two_hosts.hosts[0].address))
    rest = ["--config_file", "fsdp.yaml", "--fsdp-min-num-params=7", "--debug", script("accelerate_state.py")]
    lines = [["--machine_rank", rank, *rest, "--cpu"] for rank in (0, 1)]
    found = same_results(ACCELERATE, *lines, hosts=two_hosts.hosts)
    assert sorted(shown(found, "RANK", "GROUP_RANK")) == [("0", "0"), ("1", "0"), ("2", "1"), ("3", "1")]
    assert set(shown(found, "FSDP_OFFLOAD_PARAMS", "FSDP_MIN_NUM_PARAMS")) == {("true", "7")}


def test_accelerate_with_a_deepspeed_section_in_its_default_file(tmp_path, closed_port):
    needs.package("deepspeed")
    section = {"zero_stage": 3, "gradient_accumulation_steps": 4, "offload_param_device": "cpu"}
    config = {"distributed_type": "DEEPSPEED", "deepspeed_config": section, "num_processes": 8}
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(
        json.dumps({**config, "mixed_precision": "fp16"})
    )
    line = ["--num_processes=2", "--zero_stage", 2, "--main_process_port", closed_port]
    env = {"HF_HOME": str(tmp_path)}
    found = same_results(ACCELERATE, [*line, script("accelerate_state.py")], env=env, cwd=tmp_path)
    names = ("ACCELERATE_DEEPSPEED_ZERO_STAGE", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "WORLD_SIZE")
    assert shown(found, *names) == [("2", "4", "2")] * 2


def test_deepspeed_on_two_hosts_by_hand_and_over_ssh(two_hosts):
    """Its own way over ssh needs pdsh."""
    needs.package("deepspeed")
    (two_hosts.folder / "hostfile").write_text("node0 slots=4\nunused slots=4\nnode1 slots=4\n")
    line = ["-H", "hostfile", "--include", "node1:3,1@node0:0,1", "--master_port", 29600, "--module"]
    program = ["local_rank", "--lr", "a b"]
    env = {"SHOW": f"{PLACE} MASTER_PORT", "PYTHONPATH": str(script("local_rank.py").parent)}
    by_hand = [*line, "--no_ssh", "--master_addr", two_hosts.hosts[0].address]
    lines = [[*by_hand, f"--node_rank={rank}", *program] for rank in (0, 1)]
    found = same_results(DEEPSPEED, *lines, hosts=two_hosts.hosts, env=env)
    assert shown(found, "CROSS_RANK", "CUDA_VISIBLE_DEVICES", "arguments") == [
        (node, mask, [f"--local_rank={local_rank}", "--lr", "a b"])
        for node, mask in (("0", "0,1"), ("1", "1,3"))
        for local_rank in (0, 1)
    ]
    (two_hosts.folder / ".deepspeed_env").write_text("SHARED=a b\n")
    env["SHOW"] += " SHARED"
    with Logins(two_hosts) as logins:
        line += ["--ssh_port", 22, *program]
        over_ssh = results(DLAUNCH, line, hosts=[two_hosts.infra], env={**env, **logins.env})
    assert list(map(json.loads, over_ssh)) == [{**json.loads(each), "SHARED": "a b"} for each in found]


def test_slurm_starts_the_nodes_of_a_deepspeed_or_accelerate_line(slurm):
    needs.package("accelerate")
    config = slurm.cluster.folder / "two.yaml"
    config.write_text(
        "distributed_type: MULTI_GPU\nmachine_rank: 0\nnum_machines: 2\nmixed_precision: bf16\n"
    )
    batch = f"""
        SHOW='RANK CROSS_RANK' dlaunch --num_nodes 2 --num_gpus 1 {script("local_rank.py")}
        SHOW='RANK ACCELERATE_MIXED_PRECISION' dlaunch --config_file {config} --num_processes 2 \
            {script("local_rank.py")}
    """
    job = slurm.submit("--nodes=2", "--wrap", f"set -e{batch}")
    assert job.wait() == 0, job.output
    found = [json.loads(line[8:]) for line in job.output.splitlines() if line.startswith("result: ")]
    for rank in "01":
        assert {"RANK": rank, "CROSS_RANK": rank, "arguments": ["--local_rank=0"]} in found
        assert {"RANK": rank, "ACCELERATE_MIXED_PRECISION": "bf16", "arguments": []} in found


def test_the_local_rank_is_passed_as_torch_distributed_launch_does(closed_port):
    needs.package("torch")
    line = ["--nproc_per_node=2", f"--master_port={closed_port}", script("local_rank.py"), "-x"]
    old, env = [sys.executable, "-m", "torch.distributed.launch"], {"SHOW": "RANK OMP_NUM_THREADS"}
    found = same_results(old, line, ours=[["--pass-local-rank", *line]], env=env)
    assert shown(found, "arguments") == [([f"--local-rank={rank}", "-x"],) for rank in (0, 1)]
