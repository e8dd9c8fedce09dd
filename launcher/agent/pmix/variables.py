"""What Open MPI needs in a rank's environment."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from dlaunch.collectives import network
from dlaunch.collectives.mpi_owner import OPEN_MPI_FOLDERS, OPEN_MPI_STARTER
from dlaunch.launcher import cgroups
from dlaunch.launcher.agent.pmix.namespace import SERVER, SHM, Namespace
from dlaunch.launcher.config import mpi_library
from dlaunch.launcher.config.former_launcher import may_unset_pmi
from dlaunch.store.net import LOOPBACK

# The wheel would choose none of these without the hardware, but takes over a second to find that out.
_WITHOUT_FABRIC = {"btl": "^ofi,openib,usnic,uct", "mtl": "^ofi,psm,psm2"}
_PARAMETERS = "openmpi-mca-params.conf"
_OF_A_JOB = f"{SHM}/dlaunch-"


def rank_variables(namespace: Namespace, port: int, given: Mapping[str, str]) -> dict[int, dict[str, str]]:
    """By rank. A setting that the user may choose is left alone if `given` has it."""
    config, shared = namespace.config, _shared(namespace, port, given)
    # Without its rank Open MPI fails, but still does not run alone.
    omits_rank = [may_unset_pmi(each.program, {**given, **each.env}) for each in config.per_program()]
    return {
        rank: shared if omits_rank[config.attributes.appnum(rank)] else {**shared, "PMIX_RANK": str(rank)}
        for rank in namespace.ranks
    }


def _shared(namespace: Namespace, port: int, given: Mapping[str, str]) -> dict[str, str]:
    address = f"{SERVER}.0;tcp4://{LOOPBACK}:{port}"
    needed = {
        "PMIX_NAMESPACE": namespace.name,
        "PMIX_HOSTNAME": namespace.host,
        # A client takes the newest that it knows.
        **{f"PMIX_SERVER_URI{version}": address for version in (3, 4, 41)},
        "PMIX_SECURITY_MODE": "native",
        "PMIX_GDS_MODULE": "hash",
        # Each of these would have Open MPI 4 start alone, unless its own launcher is there.
        OPEN_MPI_STARTER: "^orte,slurm,flux,jsm,alps,moab",
    }
    defaults = {
        "MPIR_CVAR_PMI_VERSION": "1",  # MPICH refuses to choose between PMI-1 and PMIx
        "OMPI_MCA_opal_base_help_aggregate": "0",  # a rank's errors are evidence, even if another had them
    }
    prefixes = (mpi_library.open_mpi_prefix(each.program, given) for each in namespace.config.per_program())
    if prefix := next(filter(None, prefixes), ""):
        defaults["OPAL_PREFIX"] = prefix  # for its settings, and the texts of its errors
    if len(namespace.ranks) > 1:
        # An outer job's folder is no choice of the user's.
        ours = [name for name in OPEN_MPI_FOLDERS if given.get(name, _OF_A_JOB).startswith(_OF_A_JOB)]
        needed |= dict.fromkeys(ours, namespace.folder)
    is_crowded = namespace.config.is_bound_tightly or len(namespace.ranks) > cgroups.usable_cpus()
    if namespace.config.role_name or is_crowded:  # roles share the cores
        defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"
    tuning = {}
    if namespace.assignment.nnodes > 1:
        # Addresses cross nodes only in a fence.
        needed |= {"OMPI_MCA_pmix_base_async_modex": "0", "OMPI_MCA_pmix_base_collect_data": "1"}
        interface = network.interface_of(namespace.assignment.address, network.interface_addresses())
        if interface:
            tuning["btl_tcp_if_include"] = interface
    if prefix and namespace.config.device == "cpu" and not network.has_fabric():
        tuning |= _WITHOUT_FABRIC
    chosen = _chosen({**defaults, **given}) if tuning else set()
    if "btl_tcp_if_exclude" in chosen:  # given both lists, Open MPI goes without TCP
        chosen.add("btl_tcp_if_include")
    defaults |= {f"OMPI_MCA_{name}": value for name, value in tuning.items() if name not in chosen}
    return needed | {name: value for name, value in defaults.items() if not given.get(name)}


def _chosen(given: Mapping[str, str]) -> set[str]:
    """The settings that the user or the site has made. A variable of ours would outrank those in files."""
    names = {name.removeprefix("OMPI_MCA_") for name in given if name.startswith("OMPI_MCA_")}
    for path in _parameter_files(given):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            names |= {line.partition("=")[0].strip() for line in file if not line.startswith("#")}
    return names


def _parameter_files(given: Mapping[str, str]) -> Iterator[str]:
    yield os.path.expanduser("~/.openmpi/mca-params.conf")
    if prefix := given.get("OPAL_PREFIX"):
        yield f"{prefix}/etc/{_PARAMETERS}"
        return
    yield f"/etc/openmpi/{_PARAMETERS}"
    folders = [folder for name in ("PATH", "LD_LIBRARY_PATH") for folder in given.get(name, "").split(":")]
    for folder in filter(None, [*folders, os.path.dirname(given.get("MPI4PY_LIBMPI", ""))]):
        yield f"{folder}/../etc/{_PARAMETERS}"
