# One table for each old tool, with any rule in translate.RULES. Flags are written with `_`, which also stands for `-`.
#   extends      an earlier table, to whose lists and mappings this one adds
#   script       matches the program's file name; a table without one is only there to be extended
#   text         the flag that names the input
#   notes        what the user is always told
#   marks        flags by which the tool is known under another name
#   abbreviates  whether it takes the start of a flag for the whole, as argparse does
#   always       options that the new command always gets
#   defaults     the old tool's, which apply where a flag is absent
#   aliases      other names of a flag
#   switches     flags without a value, which a positional argument may follow
#   flags        those that map straight to a Maskwright flag or setting
#   values       the counterparts of such a flag's values; any other value is taken as the first, with a note
#   computed     those that the rule handles
#   unneeded     those that are left out, under the reason that the note gives
BERT:
  script: run_pretraining\.py
  example: run_pretraining.py
  text: input_file
  notes:
    - &tfrecords >-
      The original text is the best input, and far smaller. To read the TFRecords instead, add the vocabulary that
      made them: --tokenizer vocab.txt (or the .model file).
  marks: [max_predictions_per_seq]
  always: {--recipe: bert}
  defaults: {max_seq_length: 128, train_batch_size: 32, learning_rate: "5e-5", num_train_steps: 100000, num_warmup_steps: 10000}
  flags:
    output_dir: --out
    init_checkpoint: --from
    max_seq_length: --seq-len
    train_batch_size: --batch-size
    learning_rate: --lr
    num_train_steps: --steps
    num_warmup_steps: --warmup
    save_checkpoints_steps: --save-every
    bert_config_file: --config
  computed: [max_predictions_per_seq, do_train]
  unneeded: &tensorflow-unneeded
    not needed; training validates as it goes, and `evaluate` scores all of its text.:
      [do_eval, eval_batch_size, max_eval_steps]
    not needed; every step is logged, and a stop saves first.: [iterations_per_loop]
    not needed; on a TPU machine, pass --device xla.: [use_tpu, tpu_name, tpu_zone, gcp_project, master, num_tpu_cores]

ALBERT:
  script: run_pretraining\.py
  example: run_pretraining.py
  text: input_file
  notes: [*tfrecords]
  marks: [max_predictions_per_seq]
  always: {--recipe: albert}
  defaults: {do_train: true, max_seq_length: 512, train_batch_size: 4096, learning_rate: 0.00176,
             num_train_steps: 125000, num_warmup_steps: 3125, keep_checkpoint_max: 5}
  flags:
    output_dir: --out
    init_checkpoint: --from
    max_seq_length: --seq-len
    train_batch_size: --batch-size
    learning_rate: --lr
    num_train_steps: --steps
    num_warmup_steps: --warmup
    save_checkpoints_steps: --save-every
    albert_config_file: --config
    keep_checkpoint_max: keep_checkpoints
    optimizer: optimizer.name
    poly_power: schedule.power
  computed: [max_predictions_per_seq, do_train]
  unneeded: *tensorflow-unneeded

ALBERT-TF2.0:
  script: run_pretraining\.py
  example: run_pretraining.py
  text: input_files
  notes: [*tfrecords, "--optimizer: the old script ran AdamW even when asked for LAMB. Here LAMB is LAMB."]
  marks: [max_predictions_per_seq]
  always: {--recipe: albert}
  defaults: {max_seq_length: 512, train_batch_size: 128, learning_rate: 0.00176, num_train_epochs: 1,
             warmup_proportion: 0.1, optimizer: lamb}
  flags:
    output_dir: --out
    init_checkpoint: --from
    albert_config_file: --config
    max_seq_length: --seq-len
    train_batch_size: --batch-size
    learning_rate: --lr
    num_train_epochs: --epochs
    warmup_proportion: schedule.warmup_share
    poly_power: schedule.power
    weight_decay: optimizer.weight_decay
    adam_epsilon: optimizer.eps
    seed: --seed
    optimizer: optimizer.name
  values:
    optimizer: {lamb: lamb, adamw: adamw}
  computed: [max_predictions_per_seq, do_train]
  unneeded:
    <<: *tensorflow-unneeded
    not needed; a corpus knows its size. If that file sets another length, change --seq-len.: [meta_data_file_path]
    not needed; every GPU is used, unless you pass --processes 1.: [strategy_type]

two-phase BERT:
  script: run_pretraining_lamb(_phase[12])?\.sh
  example: run_pretraining_lamb.sh
  text: DATA_DIR
  notes: ["Both phases run in this one command, and the heads and the optimizer's state carry over."]
  always: {--recipe: bert, optimizer.name: lamb, optimizer.beta2: 0.999, schedule.power: 0.5}
  positional: [TRAIN_BATCH_SIZE_PHASE1, TRAIN_BATCH_SIZE_PHASE2, EVAL_BATCH_SIZE, LEARNING_RATE_PHASE1,
               LEARNING_RATE_PHASE2, DATATYPE, USE_XLA, NUM_GPUS, WARMUP_STEPS_PHASE1, WARMUP_STEPS_PHASE2, TRAIN_STEPS,
               SAVE_CHECKPOINT_STEPS, NUM_ACCUMULATION_STEPS_PHASE1, NUM_ACCUMULATION_STEPS_PHASE2, BERT_MODEL,
               DATA_DIR, RESULTS_DIR]
  defaults: {TRAIN_BATCH_SIZE_PHASE1: 60, TRAIN_BATCH_SIZE_PHASE2: 10, LEARNING_RATE_PHASE1: 7.5e-4,
             LEARNING_RATE_PHASE2: 5.0e-4, NUM_GPUS: 8, WARMUP_STEPS_PHASE1: 2133, WARMUP_STEPS_PHASE2: 213,
             TRAIN_STEPS: 8341, NUM_ACCUMULATION_STEPS_PHASE1: 128, NUM_ACCUMULATION_STEPS_PHASE2: 384, BERT_MODEL: large,
             RESULTS_DIR: results}
  flags: {BERT_MODEL: --size, RESULTS_DIR: --out}
  unneeded:
    not needed; precision and compiling are chosen for the device.: [DATATYPE, USE_XLA]
    not needed; evaluation uses the micro-batch.: [EVAL_BATCH_SIZE]
    not needed; every step is logged, and checkpoints go by the clock (--save-every).: [SAVE_CHECKPOINT_STEPS]

XLM:
  script: train\.py
  example: train.py
  marks: [exp_name, dump_path, lgs, mlm_steps, clm_steps]
  abbreviates: true
  always: {--recipe: xlm}
  defaults: {dump_path: dumped, exp_name: run, emb_dim: 512, n_layers: 4, n_heads: 8, dropout: 0, attention_dropout: 0,
             batch_size: 32, bptt: 256, optimizer: "adam,lr=0.0001", epoch_size: 100000, max_epoch: 100000,
             lg_sampling_factor: -1, accumulate_gradients: 1}
  flags:
    bptt: --seq-len
    emb_dim: model.width
    n_layers: model.layers
    n_heads: model.heads
    dropout: model.dropout
    attention_dropout: model.attention_dropout
    word_pred: objective.mask_rate
    word_mask_keep_rand: objective.mask_keep_random
    sample_alpha: objective.rare_word_power
    clip_grad_norm: optimizer.clip
  computed: [exp_name, dump_path, data_path, lgs, mlm_steps, clm_steps, gelu_activation, batch_size, optimizer,
             epoch_size, max_epoch, validation_metrics, stopping_criterion, lg_sampling_factor, accumulate_gradients,
             eval_only]
  unneeded:
    not needed; precision is chosen for the device.: [fp16, amp]
    not needed; ranks and their meeting place are found from the launcher.: [local_rank, master_port, debug_slurm]
    not needed; long sentence pairs are shortened to --seq-len.: [max_len]
    not needed; repeating the command resumes it.: [exp_id, save_periodic]
    "not translated, so this command starts from scratch. XLM's checkpoints are not read: --from needs the Transformers format.":
      [reload_model, reload_checkpoint, reload_emb]
    not needed; the batch is split to fit, and each process reads only its share.: [group_by_size, max_batch_size, split_data]
    "not translated: the batch is counted in sequences. Check --batch-size.": [tokens_per_batch]
    "not translated: a trained tokenizer's size is set with --vocab-size.": [max_vocab, min_count]
    "not translated: objectives have equal weights.": [lambda_mlm, lambda_clm]
    "not translated: positions are learned, the output layer is tied and plain, and languages have embeddings.":
      [sinusoidal_embeddings, share_inout_emb, use_lang_emb, asm, asm_cutoffs, asm_div_value, use_memory, context_size]
    "not translated: Maskwright trains encoders, and no translation models.":
      [mt_steps, bt_steps, ae_steps, pc_steps, encoder_only, lambda_pc, lambda_ae, lambda_mt, lambda_bt, word_shuffle,
       word_dropout, word_blank, beam_size, length_penalty, early_stopping, eval_bleu]

SentiBERT:
  script: finetune_on_pregenerated\w*\.py
  example: finetune_on_pregenerated_sstphrase.py
  text: pregenerated_data
  notes:
    - "--pregenerated_data: that folder should now hold the bracketed trees, such as SST's train.txt."
    - To mask opinion words more often, add --set objective.lexicon=SentiWordNet_3.0.0.txt.
  abbreviates: true
  always: {--recipe: sentibert}
  defaults: {bert_model: bert-base-uncased, epochs: 3, train_batch_size: 32, learning_rate: "2e-5", warmup_proportion: 0.1, seed: 42}
  flags:
    output_dir: --out
    epochs: --epochs
    train_batch_size: --batch-size
    learning_rate: --lr
    seed: --seed
    warmup_proportion: schedule.warmup_share
  computed: [bert_model]
  unneeded:
    not needed; the model's own tokenizer decides.: [do_lower_case]
    not needed; trees are stored as spans, and the batch is split to fit.: [reduce_memory, gradient_accumulation_steps]
    not needed; precision is chosen for the device.: [fp16, loss_scale]
    not needed; devices are found, and --device cpu forces the CPU.: [local_rank, no_cuda]

BERT's data:
  script: create_pretraining_data\.py
  example: create_pretraining_data.py
  command: prepare
  text: input_file
  defaults: {do_lower_case: true}
  flags: {vocab_file: --tokenizer, spm_model_file: --tokenizer, do_lower_case: --lowercase}
  computed: [output_file]
  unneeded:
    not needed; masks are drawn afresh in every pass, so no copies are stored.: [dupe_factor, random_seed, meta_data_file_path]
    not needed here; one corpus serves every length and objective. Give them to `pretrain` (--seq-len, --set objective.*).:
      [max_seq_length, max_predictions_per_seq, masked_lm_prob, short_seq_prob, do_whole_word_mask, ngram,
       favor_shorter_ngram, random_next_sentence]

NVIDIA's data:
  script: create_datasets_from_start\.sh
  example: create_datasets_from_start.sh
  command: prepare
  notes:
    - >-
      `maskwright prepare TEXT` replaces this script, but downloads nothing. It reads WikiExtractor's output, and one
      corpus serves both phases.
  positional: [DATASETS]
  unneeded:
    not needed; TEXT names the text.: [DATASETS]

Trainer:
  abbreviates: true
  defaults: {per_device_train_batch_size: 8, gradient_accumulation_steps: 1, num_train_epochs: 3, learning_rate: "5e-5",
             lr_scheduler_type: linear, weight_decay: 0, adam_beta2: 0.999, adam_epsilon: "1e-8", seed: 42}
  aliases:
    per_gpu_train_batch_size: per_device_train_batch_size
    num_warmup_steps: warmup_steps
    max_train_steps: max_steps
    evaluation_strategy: eval_strategy
  switches: [do_train, do_eval, do_predict, fp16, bf16, overwrite_output_dir, overwrite_cache, pad_to_max_length, no_cuda,
             push_to_hub, with_tracking, evaluate_during_training]
  flags:
    output_dir: --out
    learning_rate: --lr
    seed: --seed
    weight_decay: optimizer.weight_decay
    adam_beta1: optimizer.beta1
    adam_beta2: optimizer.beta2
    adam_epsilon: optimizer.eps
    max_grad_norm: optimizer.clip
    save_total_limit: keep_checkpoints
    load_best_model_at_end: keep_best
    gradient_checkpointing: activation_checkpointing
    lr_scheduler_type: schedule.shape
  values:
    lr_scheduler_type: {linear: polynomial, polynomial: polynomial, constant: constant, constant_with_warmup: constant,
                        inverse_sqrt: inverse-sqrt, warmup_stable_decay: wsd}
  computed: [train_file, config_name, per_device_train_batch_size, gradient_accumulation_steps, num_train_epochs, max_steps,
             warmup_steps, warmup_ratio, optim, save_steps, eval_steps, do_train, do_eval]
  unneeded:
    not needed; training validates as it goes, and checkpoints go by the clock (--save-every).:
      [eval_strategy, evaluate_during_training, per_device_eval_batch_size, per_gpu_eval_batch_size,
       eval_accumulation_steps, max_eval_samples, prediction_loss_only, save_strategy, checkpointing_steps,
       metric_for_best_model, greater_is_better, save_safetensors, save_only_model, eval_all_checkpoints]
    not needed; every step is logged, and goes to TensorBoard too.:
      [logging_steps, logging_dir, logging_strategy, logging_first_step, log_level, disable_tqdm, report_to, run_name,
       with_tracking]
    not needed; precision and compiling are chosen for the device.:
      [fp16, bf16, tf32, fp16_opt_level, fp16_backend, half_precision_backend, torch_dtype, dtype, torch_compile]
    not needed; devices and ranks are found, and --device cpu forces the CPU.:
      [local_rank, no_cuda, use_cpu, tpu_num_cores, ddp_find_unused_parameters, ddp_timeout, ddp_backend]
    not needed; text is tokenized once, on every core, and packed without padding.:
      [pad_to_max_length, preprocessing_num_workers, dataloader_num_workers, overwrite_cache, cache_dir, streaming,
       use_fast_tokenizer, use_slow_tokenizer, group_by_length, dataloader_drop_last, low_cpu_mem_usage,
       remove_unused_columns]
    not needed; repeating the command resumes it, and a new run takes a new --out.: [overwrite_output_dir]
    not needed; the Hub's own login is used, or HF_TOKEN.: [token, use_auth_token]
    "not translated: no code from the Hub is run.": [trust_remote_code]
    "not translated: each device holds the whole model.": [deepspeed, fsdp, fsdp_config, sharded_ddp]
    "not translated: the model is left in RUN/model.": [push_to_hub, hub_model_id, hub_token, hub_strategy]

Transformers:
  extends: Trainer
  script: run_mlm(_wwm|_no_trainer|_flax)?\.py|run_language_modeling\.py|run_lm_finetuning\.py
  example: run_mlm.py, run_language_modeling.py
  marks: [mlm, mlm_probability]
  always: {objective.names: mlm, optimizer.name: adamw}
  defaults: {mlm_probability: 0.15}
  aliases:
    train_data_file: train_file
    train_data_files: train_file
    eval_data_file: validation_file
    block_size: max_seq_length
    wwm: whole_word_mask
  switches: [mlm, line_by_line]
  flags:
    model_name_or_path: --from
    tokenizer_name: --tokenizer
    validation_file: --valid
    mlm_probability: objective.mask_rate
    whole_word_mask: objective.whole_words
  computed: [dataset_name, dataset_config_name, model_type, config_overrides, max_seq_length, line_by_line, mlm]
  unneeded:
    "not translated, so this command starts anew. To go on from a checkpoint's weights, give its folder as --from.":
      [resume_from_checkpoint, should_continue]
    "not translated: all of the text is used, less a share for validation unless you give --valid.":
      [max_train_samples, validation_split_percentage]

fairseq:
  script: fairseq-train|train\.py
  example: fairseq-train
  text: DATA
  notes:
    - >-
      fairseq's binary data is not read: put the original text in place of its folder. A new tokenizer is trained,
      unless you add one, such as --tokenizer FacebookAI/roberta-base.
  marks: [tokens_per_sample, max_update, total_num_update, update_freq]
  abbreviates: true
  always: {--recipe: roberta}
  positional: [DATA]
  defaults: {task: translation, arch: roberta_base, save_dir: checkpoints, tokens_per_sample: 512, update_freq: 1,
             optimizer: adam, adam_betas: "(0.9, 0.999)", adam_eps: "1e-8", weight_decay: 0, clip_norm: 0, seed: 1,
             lr_scheduler: fixed, warmup_updates: 0, mask_prob: 0.15, leave_unmasked_prob: 0.1, random_token_prob: 0.1}
  aliases: {max_sentences: batch_size, a: arch, learning_rate: lr, wd: weight_decay}
  switches: [fp16, bf16, amp, memory_efficient_fp16, cpu, tpu, mask_whole_words, no_epoch_checkpoints, no_save,
             no_progress_bar, skip_invalid_size_inputs_valid_test, find_unused_parameters, reset_optimizer,
             reset_dataloader, reset_meters, reset_lr_scheduler, disable_validation]
  flags:
    save_dir: --out
    tokens_per_sample: --seq-len
    lr: --lr
    warmup_updates: --warmup
    seed: --seed
    mask_prob: objective.mask_rate
    mask_whole_words: objective.whole_words
    adam_eps: optimizer.eps
    weight_decay: optimizer.weight_decay
    clip_norm: optimizer.clip
    power: schedule.power
    encoder_layers: model.layers
    encoder_embed_dim: model.width
    encoder_ffn_embed_dim: model.ffn_width
    encoder_attention_heads: model.heads
    max_positions: model.max_positions
    dropout: model.dropout
    attention_dropout: model.attention_dropout
    arch: --size
    optimizer: optimizer.name
    lr_scheduler: schedule.shape
  values:
    arch: {roberta_base: base, roberta: base, roberta_large: large}
    optimizer: {adam: adamw, lamb: lamb}
    lr_scheduler: {polynomial_decay: polynomial, inverse_sqrt: inverse-sqrt, fixed: constant}
  computed: [task, criterion, batch_size, max_tokens, update_freq, distributed_world_size, max_update, max_epoch,
             total_num_update, adam_betas, leave_unmasked_prob, random_token_prob, patience, save_interval_updates]
  unneeded:
    not needed; precision is chosen for the device.:
      [fp16, bf16, amp, memory_efficient_fp16, fp16_init_scale, fp16_scale_window, threshold_loss_scale, min_loss_scale]
    not needed; devices and ranks are found, and --device cpu forces the CPU.:
      [cpu, tpu, ddp_backend, distributed_port, distributed_rank, distributed_init_method, local_rank, num_workers,
       find_unused_parameters]
    not needed; every step is logged, and goes to TensorBoard too.:
      [log_format, log_interval, log_file, no_progress_bar, tensorboard_logdir, wandb_project]
    not needed; training validates as it goes, and keeps its two newest checkpoints.:
      [no_epoch_checkpoints, no_save, save_interval, keep_last_epochs, keep_interval_updates, keep_best_checkpoints,
       validate_interval, validate_interval_updates, disable_validation, skip_invalid_size_inputs_valid_test,
       train_subset, valid_subset]
    not needed; sequences are filled with text, and attention stays inside each document.:
      [sample_break_mode, shorten_method, dataset_impl, required_batch_size_multiple, bpe]
    "not translated, so this command starts from scratch. fairseq's checkpoints are not read: --from needs the Transformers format.":
      [restore_file, finetune_from_model, reset_optimizer, reset_dataloader, reset_meters, reset_lr_scheduler]
    "not translated: for spans of whole words, see objective.max_ngram.": [mask_multiple_length, mask_stdev]
    "not translated: the learning rate starts and ends at 0.": [end_learning_rate, warmup_init_lr]

fairseq's data:
  script: fairseq-preprocess
  example: fairseq-preprocess
  command: prepare
  text: trainpref
  notes: ["`prepare` tokenizes by itself: give it the text as it was before any BPE was applied."]
  abbreviates: true
  flags: {destdir: --out, validpref: --valid, workers: --workers}
  unneeded:
    not needed; a corpus has one side, and holds its tokenizer.: [only_source, srcdict, dataset_impl]
    not needed; `maskwright evaluate` reads test text as it is.: [testpref]

Trainer's fine-tuning:
  extends: Trainer
  command: finetune
  notes: &tuning-notes ["The checkpoint with the best validation score is exported, rather than the last."]
  switches: [do_lower_case, ignore_mismatched_sizes]
  flags: {max_seq_length: --seq-len}
  computed: [model_name_or_path, model_revision, tokenizer_name, do_predict]
  unneeded:
    not needed; the model brings its architecture and its tokenizer.: [model_type, do_lower_case]
    not needed; a head that does not fit the labels is replaced.: [ignore_mismatched_sizes]
    "not translated, so this command starts anew. To go on from a checkpoint's weights, give its folder as the model.":
      [resume_from_checkpoint]
    "not translated: every example is used.": [max_train_samples, max_predict_samples]
    "not translated: labels are not smoothed, but probabilities are calibrated.": [label_smoothing_factor]

Transformers GLUE:
  extends: Trainer's fine-tuning
  script: run_glue(_no_trainer)?\.py
  example: run_glue.py
  defaults: {max_seq_length: 128}
  aliases: {max_length: max_seq_length}
  computed: [task_name, data_dir, dataset_name, dataset_config_name, validation_file, test_file]

Transformers NER:
  extends: Trainer's fine-tuning
  script: run_ner(_no_trainer)?\.py
  example: run_ner.py
  marks: [label_all_tokens, return_entity_level_metrics]
  always: {--task: tag}
  aliases: {max_length: max_seq_length}
  switches: [label_all_tokens, return_entity_level_metrics]
  flags: {text_column_name: --text-column, label_column_name: --label-column}
  computed: [task_name, data_dir, dataset_name, dataset_config_name, validation_file, test_file]
  unneeded:
    not needed; the tags are those of the training file.: [labels]
    not needed; the report scores each type of entity.: [return_entity_level_metrics]
    "not translated: a word's tag is learned and read at its first token only.": [label_all_tokens]
    "not translated: if the tags are not in the last column, give its number as --label-column.": [task_type]

Trainer's answering:
  extends: Trainer's fine-tuning
  marks: [version_2_with_negative]
  always: {--task: answer}
  defaults: {max_seq_length: 384, doc_stride: 128}
  switches: [version_2_with_negative]
  unneeded: &answering-unneeded
    not needed; questions without an answer are recognised in the training file.: [version_2_with_negative]
    "not translated: questions have up to 64 tokens and answers 30. The best answer is given, unless none scores higher.":
      [max_query_length, max_answer_length, n_best_size, null_score_diff_threshold]
    not needed; problems with the examples are always reported.: [verbose_logging]

Transformers QA:
  extends: Trainer's answering
  script: run_qa(_no_trainer)?\.py
  example: run_qa.py
  computed: [doc_stride, dataset_name, dataset_config_name, validation_file, test_file]

# Unlike run_qa.py, it takes --doc_stride as the step between windows, as BERT does.
Transformers SQuAD:
  extends: Trainer's answering
  script: run_squad(_trainer)?\.py
  example: run_squad.py
  flags: {doc_stride: stride}
  computed: [data_dir, predict_file]
  unneeded:
    not needed; text is tokenized once, on every core, and packed without padding.: [threads]
    "not translated: give the language's code as --language.": [lang_id]

# This also has the flags, such as --bert_model, of BERT's first port to PyTorch, which kept the scripts' names.
BERT's fine-tuning:
  command: finetune
  notes: *tuning-notes
  always: {optimizer.eps: "1e-6"}
  defaults: {train_batch_size: 32, learning_rate: "5e-5", num_train_epochs: 3, warmup_proportion: 0.1}
  switches: [do_train, do_eval, do_predict, do_lower_case, fp16]
  flags:
    output_dir: --out
    max_seq_length: --seq-len
    train_batch_size: --batch-size
    learning_rate: --lr
    num_train_epochs: --epochs
    warmup_proportion: schedule.warmup_share
    save_checkpoints_steps: --save-every
    seed: --seed
  computed: [init_checkpoint, do_train, do_predict, bert_model]
  unneeded:
    not needed; the model brings its architecture and its tokenizer.: [bert_config_file, vocab_file, do_lower_case]
    not needed; the batch is split to fit.: [eval_batch_size, predict_batch_size, gradient_accumulation_steps]
    not needed; every step is logged, and a stop saves first.: [iterations_per_loop]
    not needed; on a TPU machine, pass --device xla.: [use_tpu, tpu_name, tpu_zone, gcp_project, master, num_tpu_cores]
    not needed; devices are found, and precision is chosen for them.: [local_rank, no_cuda, fp16, loss_scale]

BERT classifier:
  extends: BERT's fine-tuning
  script: run_classifier\.py
  example: run_classifier.py
  defaults: {max_seq_length: 128}
  computed: [task_name, data_dir, do_eval]

BERT SQuAD:
  extends: BERT's fine-tuning
  script: run_squad\.py
  example: run_squad.py
  marks: [version_2_with_negative]
  always: {--task: answer}
  defaults: {max_seq_length: 384, doc_stride: 128}
  flags: {doc_stride: stride}
  computed: [train_file, predict_file]
  unneeded: *answering-unneeded
