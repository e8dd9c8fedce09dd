"""What DistributedDataParallel knows beside its module's state_dict.

After its first backward pass, DDP regroups the gradients into buckets in the order in which they became
ready. An element's place in its bucket decides the order in which three or more ranks' terms are added.
So a resumed run equals an undisturbed one only if its very first step has the regrouped buckets.
"""

from __future__ import annotations

import importlib
import re
import sys
from typing import Any

from dlaunch.state.values import Node

torch = importlib.import_module("torch")  # by name, so that type checking needs no torch

# These are private to torch. Without them a job still resumes, and says that it may round differently.
_OLDER_BUILD = "_build_parameters_for_reducer"
_REDUCER_METHODS = ("_remove_autograd_hooks", "_push_all_rebuilt_params", "_rebuild_buckets")


class Replica:
    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self._order: list[int] | None = None  # once it is final

    def replicated_parameters(self, world_size: int) -> list[Any]:
        ddp = self._ddp
        drifts = any(getattr(hook, "__name__", "") == "post_localSGD_hook" for hook, _ in ddp._comm_hooks)
        return [] if drifts or ddp.process_group.size() != world_size else ddp._module_parameters

    def extras(self) -> Node:
        # After a forward pass without gradients, the next one does not broadcast the buffers.
        return {"order": self._ready_order(), "broadcast": self._ddp.require_forward_param_sync}

    def load_extras(self, extras: Node) -> None:
        self._ddp.require_forward_param_sync = extras["broadcast"]
        if extras["order"] and self._regroups() and not self._regroup(extras["order"]):
            print(
                "dlaunch: this DDP model's gradient buckets cannot be restored, "
                "so the next step may round differently than in an undisturbed run",
                file=sys.stderr,
            )

    def _regroups(self) -> bool:
        ddp = self._ddp
        has_buckets = hasattr(ddp, "reducer") and not getattr(ddp, "_use_python_reducer", False)
        return has_buckets and (ddp.static_graph or not ddp.find_unused_parameters)

    def _ready_order(self) -> list[int] | None:
        """Of the parameters in the buckets of the next step. None while those are the initial ones."""
        ddp = self._ddp
        if self._order or not self._regroups():
            return self._order
        if ddp._has_rebuilt_buckets:
            key = "rebuilt_per_bucket_param_indices"
            if key not in ddp._get_ddp_logging_data():
                ddp.logger.set_runtime_stats_and_log()  # as the next forward pass would
            self._order = [int(n) for n in re.findall(r"\d+", ddp._get_ddp_logging_data().get(key, ""))]
            if self._order:
                return self._order
        times = ddp.reducer.get_backward_stats()
        return sorted(range(len(times)), key=times.__getitem__) if any(times) else None

    def _regroup(self, order: list[int]) -> bool:
        """Give DDP a new reducer, as unpickling does, but with the parameters in that order.

        Unlike a pretended backward pass, this sends no gradients and runs none of the script's hooks.
        """
        ddp, dist = self._ddp, torch.distributed
        build = getattr(ddp, "_build_params_for_reducer", None) or getattr(ddp, _OLDER_BUILD, None)
        if not build or not all(hasattr(ddp.reducer, name) for name in _REDUCER_METHODS):
            return False
        parameters, is_sparse = build()
        has_builtin_hook = "comm_hook" in ddp._get_ddp_logging_data() and not ddp._comm_hooks
        if len(parameters) != len(order) or has_builtin_hook or ddp.mixed_precision is not None:
            return False
        agreed = torch.tensor(order, device=parameters[0].device)
        ddp.process_group.broadcast([agreed]).wait()  # DDP goes by its first rank's order
        self._order = order = agreed.tolist()
        parameters, is_sparse = [parameters[i] for i in order], [is_sparse[i] for i in order]
        ddp.reducer._remove_autograd_hooks()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, is_sparse, names, ddp.static_graph)
        if ddp.static_graph:
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
            ddp._static_graph_delay_allreduce_enqueued = False
        for hook, state in ddp._comm_hooks:
            dist._register_comm_hook(ddp.reducer, state, hook)
        ddp.reducer._push_all_rebuilt_params()
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
        return True
