"""What the flags of mpiexec and mpirun mean here, whether MPICH's or Open MPI's."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import filterfalse

import click

from dlaunch.launcher.cli.dialects import mpiexec_binding, mpiexec_placement, mpiexec_programs
from dlaunch.launcher.cli.dialects.mpiexec_placement import Distribution
from dlaunch.launcher.cli.dialects.mpiexec_programs import Segment
from dlaunch.launcher.cli.dialects.translation import (
    LAST_PORT,
    Dialect,
    Flag,
    ForeignArg,
    ForeignArgs,
    Translation,
)
from dlaunch.launcher.config import rank_aliases, rank_env
from dlaunch.launcher.config.request import LaunchRequest, ProgramRequest

# Each entry is one flag: its name, and then its other spellings. All take one dash or two.
_WITH_VALUE = (
    *("n np", "host H hosts hostlist", "hostfile f machinefile machine machines default-hostfile"),
    *(
        "ppn N npernode perhost",
        "map-by",
        "rank-by",
        "bind-to binding cpu-bind",
        "membind",
        "cpu-set cpu-list",
    ),
    *("cpus-per-proc cpus-per-rank depth", "npersocket", "rankfile rf rankmap", "configfile app"),
    *("x", "genvlist envlist", "wdir wd", "path", "prefix", "iface", "localhost", "timeout", "stdin"),
    *("launcher bootstrap", "launcher-exec bootstrap-exec", "rmk", "tune am", "gpus-per-proc"),
    *("prepend-pattern", "output-filename", "outfile-pattern outfile", "errfile-pattern errfile", "output"),
    *("display", "usize", "order-nodes", "demux topolib nameserver memory-alloc-kinds"),
)
_WITH_PAIR = ("genv env", "mca gmca omca prtemca pmixmca")
_WITHOUT_VALUE = (
    *("oversubscribe", "nooversubscribe", "pernode", "bynode", "byslot bycore", "nolocal skip-launch-node"),
    *("allow-run-as-root", "use-hwthread-cpus", "genvall envall", "genvnone envnone", "quiet q"),
    *("l prepend-rank tag-output", "timestamp-output", "merge-stderr-to-stdout", "print-all-exitcodes"),
    *("report-bindings", "display-map display-allocation", "enable-x", "disable-x", "noprefix"),
    *("disable-auto-cleanup enable-recovery", "pmi-port profile hybrid-hosts disable-hostname-propagation"),
)
_OURS = ("--env", "--hosts", "--hostfile")
# Spellings that only MPICH's mpiexec has. A line without any may have been written for Open MPI's.
_OF_MPICH = {"f", "hosts", "hostlist", "ppn", "perhost", "genv", "env", "genvall", "envall", "l", "launcher"}
_OF_MPICH |= {"genvlist", "envlist", "prepend-rank", "prepend-pattern", "bootstrap", "iface"}

_MAPPING = "under --bind-to, a rank goes to its accelerator's NUMA node, and others fill the nodes in order"
_UNNEEDED = {
    **dict.fromkeys(("allow-run-as-root", "use-hwthread-cpus"), "dlaunch has no such limit to lift"),
    **dict.fromkeys(("prefix", "noprefix"), "every host runs dlaunch from the same path"),
    **dict.fromkeys(("iface", "localhost"), "each node uses the interface by which it reaches the store"),
    **dict.fromkeys(("launcher", "rmk"), "dlaunch finds the scheduler, and uses ssh for other hosts"),
    **dict.fromkeys(("display", "display-map"), "--dry-run shows where each rank runs"),
    "genvall": "the ranks inherit the environment",
    "byslot": "the hosts' slots are filled in order",
    "nooversubscribe": "only --oversubscribe, or a flag of MPICH's, lets the ranks exceed the slots",
    "print-all-exitcodes": "a failure is explained, and --report FILE writes it down",
    "disable-x": "dlaunch asks for no X forwarding",
    "quiet": "dlaunch says little unless something fails",
}
_UNSUPPORTED = {
    "membind": "start dlaunch through numactl, whose memory policy the ranks keep",
    "cpu-set": "start dlaunch through taskset -c, and the ranks stay within those CPUs",
    **dict.fromkeys(
        ("outfile-pattern", "errfile-pattern", "output"), "--log-dir DIR keeps each rank's output"
    ),
    **dict.fromkeys(("demux", "pmi-port"), "it tunes MPICH's own process manager"),
    "tune": "give its settings by --mca and -x",
    "timestamp-output": "pipe the output through ts",
    "merge-stderr-to-stdout": "add 2>&1",
    "timeout": "start dlaunch through the timeout command, or use --stall-timeout",
    "enable-x": "set ForwardX11 in ~/.ssh/config",
}
_REFUSED = {
    "npersocket": "use -N with the ranks of a whole node",
    "rankfile": "list the hosts with their slots, in the order of their ranks",
    "order-nodes": "list the hosts in the order of their ranks",
    "configfile": "give the programs on the command line, joined by ':'",
    "nolocal": "leave this host out of the list",
    "path": "give the program by its path",
    "genvnone": "the ranks inherit the environment, so start dlaunch through env -i",
    "gpus-per-proc": "every rank sees all of its node's devices, and chooses by LOCAL_RANK",
    "disable-auto-cleanup": "a failure ends all ranks, and --max-restarts starts them again",
}
_SHELL_SETTINGS = {"plm_rsh_agent": "agent", "plm_ssh_agent": "agent", "orte_rsh_agent": "agent"}
_SHELL_SETTINGS |= {"plm_rsh_args": "args", "plm_ssh_args": "args"}
# How the settings of mpirun itself begin.
_OF_MPIRUN = (
    "plm",
    "ras",
    "rmaps",
    "routed",
    "oob",
    "odls",
    "iof",
    "ess",
    "schizo",
    "orte_",
    "prte_",
    "hwloc_",
)
_MAP_BY = re.compile(r"(?:ppr:(?P<count>[^:]*):)?(?P<unit>[^:]*)(?::(?P<modifiers>.*))?", re.DOTALL)
_PARTS_OF_A_NODE = ("socket", "package", "numa", "board", "l1cache", "l2cache", "l3cache")


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    first = Segment(flags, list(request.command), request.module, request.no_python)
    segments = mpiexec_programs.split(first, _FLAGS, translation)
    if refusals := [refusal for segment in segments for refusal in _refusals(segment.flags)]:
        raise click.UsageError("\n".join(refusals))
    spellings = {use.source.lstrip("-") for each in segments for _, use in _each_spelling(each.flags)}
    is_mpichs = bool(spellings & _OF_MPICH)
    if not is_mpichs:
        request = replace(request, rank_aliases=(rank_aliases.OPEN_MPI,))
    request = replace(request, was_once_per_node=False)
    if len(segments) > 1:
        request = _with_programs(request, segments, translation)
        flags = mpiexec_programs.of_the_job(segments, _FLAGS)
    request = _export(replace(request, folder=_folder(flags) or request.folder), flags, translation)
    request = _choose_shell(_tune(request, flags, translation), flags)
    request = _route_output(request, flags, translation)
    request = mpiexec_binding.translate(request, flags, translation)
    wanted = replace(_distribution(flags, translation), wraps=is_mpichs)
    if any("host" in segment.flags for segment in segments[1:]):
        hosts = mpiexec_placement.hosts_of_programs([each.flags for each in segments], wanted, translation)
        flags, wanted = {**flags, "host": hosts}, Distribution(wanted.total)
    request = mpiexec_placement.name_hosts(request, flags, translation)
    if given := flags.get("usize"):
        request = replace(request, universe_size=mpiexec_placement.universe_size(request, given))
    _note(request, flags, translation)
    return mpiexec_placement.place(request, wanted, translation)


def _folder(flags: ForeignArgs) -> str:
    return (given.value or given.reject("a folder")) if (given := flags.get("wdir")) else ""


def _with_programs(
    request: LaunchRequest, segments: list[Segment], translation: Translation
) -> LaunchRequest:
    programs = []
    for index, each in enumerate(segments):
        own = mpiexec_programs.of_one(segments, index, _FLAGS)
        exported = _export(replace(request, env=()), own, translation)
        count, command = own["n"].number(1), tuple(each.command)
        programs.append(
            ProgramRequest(count, command, each.module, each.no_python, exported.env, _folder(own))
        )
        request = replace(exported, env=request.env)  # the master's address is the whole world's
    return replace(request, programs=tuple(programs))


def _note(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> None:
    for name, given in _each_spelling(flags):
        if name in _UNNEEDED:
            translation.unneeded(given, _UNNEEDED[name])
        elif name in _UNSUPPORTED:
            translation.unsupported(given, _UNSUPPORTED[name])
        elif name == "rank-by":
            translation.unsupported(given, "the ranks are numbered host by host")
        elif name == "stdin":
            translation.unneeded(given, "rank 0 reads the input")
        elif name == "oversubscribe" and not request.lists_hosts:
            translation.unneeded(given, "only the slots of listed hosts limit the ranks")


def _each_spelling(flags: ForeignArgs) -> list[tuple[str, ForeignArg]]:
    """Flags that share an answer share a name, and the user is to hear of each."""
    return list(
        {use.source: (name, use) for name, given in flags.items() for use in given.every_use}.values()
    )


def _refusals(flags: ForeignArgs) -> Iterator[str]:
    """All at once, so that a long line takes one correction."""
    for name, given in _each_spelling(flags):
        if name in _REFUSED:
            yield f"{given} is not supported: {_REFUSED[name]}"
        elif name == "stdin" and given.value != "0":
            yield f"{given} is not supported: rank 0 reads the input, and </dev/null gives it none"
        elif name == "map-by":
            count, unit, _ = _read_map_by(given)
            if unit not in (
                ("node",) if count else ("", "slot", "core", "hwthread", "node", *_PARTS_OF_A_NODE)
            ):
                yield f"{given} is not supported: use slot, node, or ppr:N:node with a node's ranks"


def _read_map_by(given: ForeignArg) -> tuple[str | None, str, list[str]]:
    match = _MAP_BY.fullmatch(given.value.lower())
    assert match  # every part of it is optional
    return match["count"], match["unit"], re.findall(r"[^:,]+", match["modifiers"] or "")


def _distribution(flags: ForeignArgs, translation: Translation) -> Distribution:
    counts = [flags["ppn"]] if "ppn" in flags else []
    if given := flags.get("pernode"):
        counts.append(replace(given, value="1"))
    unit, modifiers = "", list[str]()
    if given := flags.get("map-by"):
        count, unit, modifiers = _read_map_by(given)
        unknown = set(filterfalse(mpiexec_binding.counts_cores, modifiers)) - {
            "oversubscribe",
            "nooversubscribe",
        }
        if count is not None:
            counts.append(ForeignArg(f"{given.source} ppr", count))
            unit = "slot"
        elif unit in _PARTS_OF_A_NODE:
            translation.unsupported(ForeignArg(f"{given.source} {unit}", ""), _MAPPING)
        elif unit != "node" and not modifiers:
            translation.unneeded(given, _UNNEEDED["byslot"])
        if unknown:
            translation.unsupported(ForeignArg(f"the last part of {given}", ""), _MAPPING)
    if len({count.number(1) for count in counts}) > 1:
        raise click.UsageError(f"{counts[0]} contradicts {counts[-1]}; give only one")
    return Distribution(
        total=flags.get("n"),
        per_node=counts[0] if counts else None,
        by_node=unit == "node" or "bynode" in flags,
        oversubscribe="oversubscribe" in flags or "oversubscribe" in modifiers,
    )


def _export(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    env = []
    for given, name, value in _variables(flags):
        named = ForeignArg(f"{given.source} {name}", value or "")
        if value is None:
            translation.unneeded(named, "it is not set here")
        elif name == "MASTER_ADDR":
            request = replace(request, master_address=value)
        elif name == "MASTER_PORT":
            request = replace(request, master_port=named.number(0, LAST_PORT))
        elif rank_env.is_identity(name):
            translation.unneeded(named, "dlaunch gives each rank its own")
        else:
            env.append(f"{name}={value}")
    if listed := flags.get("genvlist"):
        translation.notes.append(
            f"{listed.source} passes its variables, but the ranks inherit the others too"
        )
    return replace(request, env=(*env, *request.env))


def _variables(flags: ForeignArgs) -> Iterator[tuple[ForeignArg, str, str | None]]:
    """A name without a value takes this host's, even if it is one that would not travel by itself."""
    for flag in ("genvlist", "x", "genv"):
        # MPICH's -env outranks its -genv, wherever they stand.
        uses = flags[flag].every_use if flag in flags else ()
        for given in sorted(uses, key=lambda use: use.source == "-env"):
            for text in given.value.split(",") if flag == "genvlist" else [given.value]:
                name, equals, value = text.partition("=")
                if not name:
                    given.reject("a variable's name")
                if name.endswith("*") and not equals:
                    matching = sorted(each for each in os.environ if each.startswith(name[:-1]))
                    yield from ((given, each, os.getenv(each)) for each in matching or [name])
                else:
                    yield given, name, value if equals else os.getenv(name)


def _tune(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    """Open MPI's library takes its settings from variables."""
    env, passed, unneeded = [], [], []
    for given in flags["mca"].every_use if "mca" in flags else ():
        key = given.value.partition("=")[0]
        if key in _SHELL_SETTINGS:
            continue
        if key.startswith(_OF_MPIRUN) or given.source.endswith("prtemca"):
            unneeded.append(key)
        else:
            passed.append(key)
            env.append(f"{'PMIX' if given.source.endswith('pmixmca') else 'OMPI'}_MCA_{given.value}")
    if unneeded:
        named = ForeignArg(f"{flags['mca'].source} {', '.join(unneeded)}", "")
        translation.unneeded(named, "it tunes mpirun itself")
    if passed:
        translation.notes.append(f"{flags['mca'].source} {', '.join(passed)} is passed on, for Open MPI only")
    return replace(request, env=(*env, *request.env))


def _choose_shell(request: LaunchRequest, flags: ForeignArgs) -> LaunchRequest:
    shell = {"agent": flags["launcher-exec"]} if "launcher-exec" in flags else {}
    for given in flags["mca"].every_use if "mca" in flags else ():
        key, _, value = given.value.partition("=")
        if key in _SHELL_SETTINGS:
            shell[_SHELL_SETTINGS[key]] = ForeignArg(f"{given.source} {key}", value)
    if not shell:
        return request
    from dlaunch.launcher.remote import login

    agent, arguments = (_split(shell[part]) if part in shell else [] for part in ("agent", "args"))
    if agent in ([], ["ssh"]):
        agent = login.ssh_command(request.node_timeout)
    return replace(request, remote_shell=(*agent, *arguments))


def _split(given: ForeignArg) -> list[str]:
    try:
        return shlex.split(given.value.partition(" : ")[0])  # the first of Open MPI's alternatives
    except ValueError:
        given.reject("words as a shell would read them")


def _route_output(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    if given := flags.get("output-filename"):
        request = translation.set(request, "log_dir", given, given.value)
    if not (given := flags.get("prepend-pattern") or flags.get("l")):
        return request
    if "no_prefix" in translation.typed:
        raise click.UsageError(f"{given} contradicts --no-prefix; give only one")
    if "%" in given.value.replace("%r", ""):
        translation.unsupported(given, "only %r, the rank, can be filled in")
        return request
    prefix = given.value.replace("$", "$$").replace("%r", "${rank}") or "[${rank}]"
    return replace(request, no_prefix=False, output=replace(request.output, prefix=prefix + " "))


def _flag(entry: str, *, takes_value: bool = True, takes_pair: bool = False) -> Flag:
    names = entry.split()
    spellings = (dashes + name for name in names for dashes in ("-", "--"))
    return Flag(names[0], tuple(word for word in spellings if word not in _OURS), takes_value, takes_pair)


_FLAGS = (
    *map(_flag, _WITH_VALUE),
    *(_flag(entry, takes_pair=True) for entry in _WITH_PAIR),
    *(_flag(entry, takes_value=False) for entry in _WITHOUT_VALUE),
)
DIALECT = Dialect("mpiexec", _FLAGS, translate, mixes=True)
