"""The flags of `accelerate launch`. They must be known before Accelerate is asked, to find the script."""

from __future__ import annotations

from dlaunch.launcher.cli.dialects.translation import Flag

OF_TORCHRUN = (
    *("tee", "log_dir", "role", "rdzv_backend", "rdzv_conf", "max_restarts", "monitor_interval"),
    *("module", "no_python"),
)

# By the start of their names.
_WITH_VALUE = {
    "": """config_file mixed_precision num_processes num_machines num_cpu_threads_per_process gpu_ids
        machine_rank main_process_ip main_process_port main_training_function vm mpirun_hostfile zero_stage
        zero3_init_flag zero3_save_16bit_model gradient_accumulation_steps gradient_clipping""",
    "aws_": "access_key_id secret_access_key",
    "dynamo_": "backend mode",
    "offload_": "optimizer_device param_device optimizer_nvme_path param_nvme_path",
    "deepspeed_": """config_file hostfile exclusion_filter inclusion_filter multinode_launcher
        moe_layer_cls_names""",
    "fsdp_": """version offload_params min_num_params sharding_strategy reshard_after_forward auto_wrap_policy
        transformer_layer_cls_to_wrap backward_prefetch state_dict_type forward_prefetch use_orig_params
        cpu_ram_efficient_loading sync_module_states activation_checkpointing
        activation_checkpointing_offload""",
    "megatron_lm_": """tp_degree pp_degree use_custom_fsdp no_load_optim no_save_optim eod_mask_loss
        overlap_cpu_optimizer_d2h_h2d optimizer_cpu_offload use_precision_aware_optimizer
        decoder_last_pipeline_num_layers num_micro_batches sequence_parallelism recompute_activations
        use_distributed_optimizer gradient_clipping recompute_granularity recompute_method
        recompute_num_layers attention_backend expert_model_parallel_size context_parallel_size
        attention_dropout hidden_dropout attention_softmax_in_fp32 expert_tensor_parallel_size
        calculate_per_token_loss use_rotary_position_embeddings""",
    "fp8_": """backend margin interval format amax_history_len amax_compute_algo override_linear_precision
        enable_fsdp_float8_all_gather pad_inner_dim""",
    "parallelism_config_": """dp_replicate_size dp_shard_size tp_size cp_size cp_backend cp_comm_strategy
        sp_size sp_backend sp_seq_length sp_seq_length_is_variable sp_attn_implementation""",
}
_WITHOUT_VALUE = {
    "": """cpu multi_gpu tpu debug same_network enable_cpu_affinity tpu_cluster no_tpu_cluster tpu_use_sudo
        downcast_bf16 fp8_use_autocast_during_eval""",
    "use_": "deepspeed fsdp megatron_lm parallelism_config",
    "dynamo_use_": "fullgraph dynamic regional_compilation",
}


def _flags(groups: dict[str, str], *, takes_value: bool) -> list[Flag]:
    names = [start + rest for start, rests in groups.items() for rest in rests.split()]
    return [
        Flag(name, tuple(dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))), takes_value)
        for name in names
    ]


FLAGS = (
    *_flags(_WITH_VALUE, takes_value=True),
    *_flags(_WITHOUT_VALUE, takes_value=False),
    Flag("quiet", ("--quiet", "-q"), takes_value=False),
)
