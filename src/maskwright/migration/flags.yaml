# One table per old tool. `flags` map to a Maskwright flag or setting; `computed` ones are handled in old_rules.py;
# `unneeded` ones get their reason as a note. `defaults` are the old tool's, which apply where a flag is absent.
bert:
  script: run_pretraining\.py
  example: run_pretraining.py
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
  computed: [input_file, max_predictions_per_seq]
  unneeded: &tensorflow-unneeded
    not needed; every run trains, and is evaluated on held-out text as it goes.:
      [do_train, do_eval, eval_batch_size, max_eval_steps]
    not needed; every step is logged, and a stop saves first.: [iterations_per_loop]
    not needed; on a TPU machine, pass --device xla.: [use_tpu, tpu_name, tpu_zone, gcp_project, master, num_tpu_cores]

albert:
  script: run_pretraining\.py
  example: run_pretraining.py
  always: {--recipe: albert}
  defaults: {max_seq_length: 512, train_batch_size: 4096, learning_rate: 0.00176, num_train_steps: 125000,
             num_warmup_steps: 3125, keep_checkpoint_max: 5}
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
  computed: [input_file, max_predictions_per_seq]
  unneeded: *tensorflow-unneeded

albert-tf2:
  script: run_pretraining\.py
  example: run_pretraining.py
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
  computed: [input_files, max_predictions_per_seq, optimizer]
  unneeded:
    <<: *tensorflow-unneeded
    not needed; a corpus knows its size. If that file sets another length, change --seq-len.: [meta_data_file_path]
    not needed; every GPU is used, unless you pass --processes 1.: [strategy_type]

two-phase bert:
  script: run_pretraining_lamb\.sh
  example: run_pretraining_lamb.sh
  always: {--recipe: bert, optimizer.name: lamb, optimizer.beta2: 0.999, schedule.power: 0.5}
  positional: [TRAIN_BATCH_SIZE_PHASE1, TRAIN_BATCH_SIZE_PHASE2, EVAL_BATCH_SIZE, LEARNING_RATE_PHASE1,
               LEARNING_RATE_PHASE2, DATATYPE, USE_XLA, NUM_GPUS, WARMUP_STEPS_PHASE1, WARMUP_STEPS_PHASE2, TRAIN_STEPS,
               SAVE_CHECKPOINT_STEPS, NUM_ACCUMULATION_STEPS_PHASE1, NUM_ACCUMULATION_STEPS_PHASE2, BERT_MODEL,
               DATA_DIR, RESULTS_DIR]
  defaults: {TRAIN_BATCH_SIZE_PHASE1: 60, TRAIN_BATCH_SIZE_PHASE2: 10, LEARNING_RATE_PHASE1: 7.5e-4,
             LEARNING_RATE_PHASE2: 5.0e-4, NUM_GPUS: 8, WARMUP_STEPS_PHASE1: 2133, WARMUP_STEPS_PHASE2: 213,
             TRAIN_STEPS: 8341, NUM_ACCUMULATION_STEPS_PHASE1: 128, NUM_ACCUMULATION_STEPS_PHASE2: 384, BERT_MODEL: large}
  flags: {BERT_MODEL: --size}
  unneeded:
    not needed; precision and compiling are chosen for the device.: [DATATYPE, USE_XLA]
    not needed; evaluation uses the micro-batch.: [EVAL_BATCH_SIZE]
    not needed; every step is logged, and checkpoints go by the clock (--save-every).: [SAVE_CHECKPOINT_STEPS]

xlm:
  script: train\.py
  example: train.py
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
             epoch_size, max_epoch, validation_metrics, stopping_criterion, lg_sampling_factor, accumulate_gradients]
  unneeded:
    not needed; precision is chosen for the device.: [fp16, amp]
    not needed; ranks and their meeting place are found from the launcher.: [local_rank, master_port, debug_slurm]
    not needed; long sentence pairs are shortened to --seq-len.: [max_len]
    not needed; repeating the command resumes it.: [exp_id, reload_checkpoint, save_periodic]
    "not translated: Maskwright trains encoders, and no translation models.": [mt_steps, bt_steps, ae_steps, encoder_only]

sentibert:
  script: finetune_on_pregenerated\w*\.py
  example: finetune_on_pregenerated_sstphrase.py
  always: {--recipe: sentibert}
  defaults: {bert_model: bert-base-uncased, epochs: 3, train_batch_size: 32, learning_rate: "2e-5", warmup_proportion: 0.1, seed: 42}
  flags:
    output_dir: --out
    epochs: --epochs
    train_batch_size: --batch-size
    learning_rate: --lr
    seed: --seed
    warmup_proportion: schedule.warmup_share
  computed: [pregenerated_data, bert_model]
  unneeded:
    not needed; the model's own tokenizer decides.: [do_lower_case]
    not needed; trees are stored as spans, and the batch is split to fit.: [reduce_memory, gradient_accumulation_steps]
    not needed; precision is chosen for the device.: [fp16, loss_scale]
    not needed; devices are found, and --device cpu forces the CPU.: [local_rank, no_cuda]

create data:
  script: create_pretraining_data\.py
  example: create_pretraining_data.py
  command: prepare
  defaults: {do_lower_case: true}
  flags: {vocab_file: --tokenizer, do_lower_case: --lowercase}
  computed: [input_file, output_file, spm_model_file]
  unneeded:
    not needed; masks are drawn afresh in every pass, so no copies are stored.: [dupe_factor, random_seed, meta_data_file_path]
    not needed here; one corpus serves every length and objective. Give them to `pretrain` (--seq-len, --set objective.*).:
      [max_seq_length, max_predictions_per_seq, masked_lm_prob, short_seq_prob, do_whole_word_mask, ngram,
       favor_shorter_ngram, random_next_sentence]
