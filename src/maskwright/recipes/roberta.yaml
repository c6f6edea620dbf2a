# RoBERTa (Liu et al., 2019).
tokenizer: bpe
model: {family: roberta, segments: 1, norm_eps: 1.0e-5}
objective: {names: [mlm], repeat_weight: 0.3}
optimizer: {name: adamw, base_lr: 2.0e-3}
schedule: {shape: polynomial}
fast: {matching_init: true, topic_init: true, subword_init: true}
sizes: bert
