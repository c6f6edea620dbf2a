# XLM (Lample and Conneau, 2019). Translation LM joins in when the corpus has aligned files.
tokenizer: bpe
model: {family: xlm}
objective: {names: [mlm, tlm], language_power: 0.5}
optimizer: {name: adamw, base_lr: 3.0e-3, clip: 5}
schedule: {shape: inverse-sqrt, warmup_share: 0.1}
sizes: bert
