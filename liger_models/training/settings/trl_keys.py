"""What becomes of each key of TRL 1.20's configs, of transformers' TrainingArguments, and of their older versions.

A key takes effect, cannot change the result here, or is refused. `recipe.py` applies the table.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Effect:
    """The key is a setting, or another name of `setting`. Any other is translated by its value."""

    setting: str | None = None


@dataclass(frozen=True)
class Inert:
    """At no value can the key change what is trained."""


@dataclass(frozen=True)
class Refused:
    """The key is inert if it is null or empty, or has a `neutral` value."""

    reason: str
    neutral: tuple[Any, ...] = (False,)


_OWN_SCRIPT = "it belongs to the script of the repository that the recipe is from"

# The keys, and what becomes of them.
_TABLE: dict[str, Effect | Inert | Refused] = {
    # Under the same name.
    """model_revision dtype chat_template chat_template_path chat_template_kwargs eos_token pad_token seed
    use_peft lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save use_rslora use_dora load_in_4bit
    dataset_config dataset_train_split dataset_test_split dataset_text_field dataset_prompt_column system_prompt
    datasets dataset_mixture test_split_size max_length max_prompt_length packing shuffle_dataset dataset_streaming
    assistant_only_loss completion_only_loss do_eval
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps max_steps num_train_epochs
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim weight_decay adam_beta1 adam_beta2
    adam_epsilon max_grad_norm neftune_noise_alpha gradient_checkpointing activation_offloading
    output_dir overwrite_output_dir resume_from_checkpoint ignore_data_skip save_strategy save_steps save_total_limit
    save_only_model logging_steps eval_strategy eval_steps metric_for_best_model greater_is_better ddp_timeout
    load_best_model_at_end report_to run_name wandb_project wandb_entity wandb_run_group
    push_to_hub hub_model_id hub_strategy hub_always_push hub_private_repo hub_revision hub_token
    beta loss_type loss_weights label_smoothing cpo_alpha simpo_gamma desirable_weight undesirable_weight
    center_rewards_coefficient teacher_model_revision lmbda
    reward_weights scale_rewards num_generations num_iterations epsilon epsilon_high importance_sampling_level
    use_bias_correction_kl mask_truncated_completions log_completions sapo_temperature_pos sapo_temperature_neg
    max_tool_calling_iterations vllm_importance_sampling_correction vllm_importance_sampling_mode
    vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max
    max_completion_length temperature top_k top_p min_p repetition_penalty
    dp_replicate_size dp_shard_size cp_size""": Effect(),
    # Under another name.
    "model_name_or_path": Effect("model"),
    "dataset_name": Effect("dataset"),
    "streaming": Effect("dataset_streaming"),
    "teacher_model_name_or_path": Effect("teacher"),
    "reward_funcs": Effect("reward"),
    "torch_dtype": Effect("dtype"),
    "max_seq_length": Effect("max_length"),
    "max_new_tokens": Effect("max_completion_length"),
    "evaluation_strategy": Effect("eval_strategy"),
    "hub_model_revision": Effect("hub_revision"),
    "push_to_hub_model_id": Effect("hub_model_id"),
    "push_to_hub_token": Effect("hub_token"),
    "vllm_importance_sampling_cap": Effect("vllm_importance_sampling_clip_max"),
    # As accelerate's launcher spells them.
    "parallelism_config_dp_replicate_size": Effect("dp_replicate_size"),
    "parallelism_config_dp_shard_size": Effect("dp_shard_size"),
    "parallelism_config_cp_size": Effect("cp_size"),
    # By value.
    """bf16 use_cpu no_cuda warmup_ratio train_sampling_strategy lora_target_parameters
    reward_model_name_or_path router_aux_loss_coef parallelism_config""": Effect(),
    # How TRL gets its speed and fits in memory. The kernels, the planner and the sampler here see to that.
    """attn_implementation use_flash_attention_2 use_liger_kernel use_liger use_liger_loss liger_kernel_config tf32
    torch_compile torch_compile_backend torch_compile_mode use_cache cache_implementation torch_empty_cache_steps
    gradient_checkpointing_kwargs auto_find_batch_size padding_free pad_to_multiple_of padding_value eval_packing
    precompute_ref_log_probs precompute_ref_batch_size bnb_4bit_quant_storage
    use_vllm vllm_mode vllm_device vllm_dtype vllm_model_impl vllm_enable_sleep_mode vllm_enable_prefix_caching
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port
    vllm_gpu_memory_utilization vllm_max_model_length vllm_max_model_len vllm_tensor_parallel_size
    use_transformers_paged use_transformers_continuous_batching transformers_continuous_batching_config""": Inert(),
    # Loading and batching. No code from a checkpoint is ever run.
    """trust_remote_code dataset_num_proc preprocessing_num_workers dataset_kwargs remove_unused_columns label_names
    length_column_name dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order""": Inert(),
    # Several GPUs: the layout's sizes alone say how the ranks share the model.
    """fsdp fsdp_config accelerator_config local_rank ddp_backend ddp_find_unused_parameters
    ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ignore_bias_buffers ds3_gather_for_generation
    save_on_each_node log_on_each_node""": Inert(),
    # Logs, the mechanics of evaluation, and what every run here does anyway.
    """log_level log_level_replica logging_strategy logging_first_step logging_nan_inf_filter logging_dir disable_tqdm
    debug skip_memory_metrics include_num_input_tokens_seen include_tokens_per_second project trackio_space_id
    trackio_bucket_id trackio_static_space_id log_multimodal num_completions_to_print log_unique_prompts
    wandb_log_unique_prompts generate_during_eval eval_on_start prediction_loss_only eval_do_concat_batches
    eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics bf16_full_eval
    fp16_full_eval do_train do_predict save_safetensors enable_jit_checkpoint
    restore_callback_states_from_checkpoint""": Inert(),
    # Parameters of what is refused below, or of a loss_type that is.
    """ref_model_mixup_alpha ref_model_sync_steps f_alpha_divergence_coef entropy_coef_min entropy_coef_max
    entropy_coef_delta entropy_target vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg""": Inert(),
    # The model.
    "fp16": Refused("training is in bfloat16 or float32, with no loss scaling. Set bf16: true"),
    "load_in_8bit": Refused("frozen weights are held in 16 or in 4 bits. Set load_in_4bit: true"),
    "bnb_4bit_quant_type": Refused("four-bit weights are NF4", ("nf4",)),
    "use_bnb_nested_quant": Refused("NF4's scales are not quantised a second time"),
    "lora_task_type": Refused("the adapter's task follows from --task", ("causal_lm", "seq_cls")),
    "is_encoder_decoder": Refused("every model here is a decoder"),
    "model_init_kwargs": Refused("give dtype and model_revision as keys of their own, and edit config.json for others"),
    "ref_model_init_kwargs teacher_model_init_kwargs": Refused("the second model is loaded as the trained one is"),
    "cast_lm_head_to_fp32": Refused("the head multiplies in the model's dtype"),
    "disable_dropout": Refused("only sft has dropout, so that a policy and its reference start equal", (True,)),
    # The data.
    "truncation_mode": Refused("an example that is too long loses its end", ("keep_start",)),
    "packing_strategy": Refused("whole examples are packed, by best fit", ("bfd", "ffd")),
    "group_by_length": Refused("batches have no padding for it to save"),
    "dataloader_drop_last": Refused("an epoch's last batch is trained on, however small"),
    "data_seed": Refused("seed also sets the data's order", ()),
    # The step.
    "optim_args optim_target_modules": Refused("only adam_* and weight_decay set the optimizer's options"),
    "label_smoothing_factor": Refused("the training loss has no label smoothing"),
    "average_tokens_across_devices": Refused("the loss is the mean over the tokens of all ranks", (True,)),
    "full_determinism": Refused("some GPU kernels add in no fixed order. On a CPU, every run repeats exactly"),
    "deepspeed": Refused("there is no DeepSpeed. Start the run with torchrun, and FSDP2 shards it"),
    "eval_delay": Refused("evaluations follow eval_steps from the first step on"),
    # Preferences and distillation.
    "sync_ref_model": Refused("the reference stays as it starts"),
    "reference_free": Refused("DPO has a reference. --task cpo and simpo have none"),
    "f_divergence_type": Refused("DPO's divergence is the reverse KL", ("reverse_kl",)),
    "ld_alpha": Refused("DPO weighs all of an answer's tokens alike", (1,)),
    "use_weighting": Refused("DPO weighs all pairs alike"),
    "rpo_alpha": Refused("add sft to loss_type, and weigh it in loss_weights"),
    "discopop_tau": Refused("DiscoPOP's temperature is the paper's 0.05", (0.05,)),
    "alpha": Refused("CPO and SimPO have no AlphaPO reward"),
    "seq_kd": Refused("the teacher writes no answers. Write them with `liger-models generate`, and train on those"),
    # GRPO.
    "steps_per_generation generation_batch_size": Refused("each step samples its own batch. See num_iterations"),
    "num_generations_eval": Refused("evaluation samples num_generations too"),
    "generation_kwargs": Refused("give temperature, top_k, top_p, min_p and repetition_penalty as keys of their own"),
    "vllm_structured_outputs_regex vllm_guided_decoding_regex": Refused("sampling follows no grammar"),
    "delta": Refused("the ratio is clipped by epsilon and epsilon_high alone", ()),
    "multi_objective_aggregation": Refused("rewards are summed, and then normalised", ("sum_then_normalize",)),
    "top_entropy_quantile": Refused("all of a completion's tokens are trained", (1,)),
    "entropy_coef use_adaptive_entropy": Refused("the loss has no entropy bonus"),
    "off_policy_mask_threshold": Refused("no completion is masked for its KL divergence", ()),
    "log_completions_hub_repo": Refused("completions are printed, and never uploaded"),
    # Not TRL's trainers', but common in recipes.
    "env": Refused("a file may not change the environment. Set these variables in the shell"),
    "accelerate_config num_processes num_machines": Refused("it is for accelerate. Start the run with torchrun", (1,)),
    "dataset_mixer dataset_split dataset_splits": Refused(f"{_OWN_SCRIPT}. Give --dataset, or a mixture"),
    "benchmarks callbacks code_language code_eval_test_batch_size code_eval_scoring_mode": Refused(_OWN_SCRIPT),
}
KEYS = {key: entry for keys, entry in _TABLE.items() for key in keys.split()}
