# SentiBERT (Yin et al., 2020): phrase sentiment over parse trees, on top of a pretrained BERT (--from).
tokenizer: wordpiece
batch_size: 32
epochs: 3
model: {family: bert, segments: 2}
objective: {names: [mlm, phrases]}
optimizer: {name: adamw, base_lr: 2.0e-3, beta2: 0.999}
schedule: {shape: polynomial, warmup_share: 0.1}
sizes: bert
sampling: 2
