# BERT (Devlin et al., 2019). The smallest sizes see too little text twice for dropout to repay its cost.
tokenizer: wordpiece
model: {family: bert, segments: 2}
objective: {names: [mlm, nsp], short_rate: 0.1, repeat_weight: 0.3}
optimizer: {name: adamw, base_lr: 2.0e-3}
schedule: {shape: polynomial}
fast: {matching_init: true, topic_init: true, subword_init: true}
sizes:
  tiny: {model: {layers: 2, width: 128, heads: 4}}
  mini: {model: {layers: 4, width: 256, heads: 4}}
  small: {model: {layers: 4, width: 512, heads: 8, dropout: 0.1, attention_dropout: 0.1}}
  medium: {model: {layers: 8, width: 512, heads: 8, dropout: 0.1, attention_dropout: 0.1}}
  base: {model: {layers: 12, width: 768, heads: 12, dropout: 0.1, attention_dropout: 0.1}}
  large: {model: {layers: 24, width: 1024, heads: 16, dropout: 0.1, attention_dropout: 0.1}}
