# ALBERT (Lan et al., 2020), version 2: no dropout.
tokenizer: unigram
model: {family: albert, segments: 2, embedding_width: 128, layer_groups: 1, activation: gelu_new}
objective: {names: [mlm, sop], short_rate: 0.1, whole_words: true, max_ngram: 3, repeat_weight: 0.3}
optimizer: {name: lamb, base_lr: 8.0e-3}
schedule: {shape: polynomial}
fast: {matching_init: true, topic_init: true, subword_init: true}
# LAMB's steps are in proportion to a matrix's norm, so in a narrow model the usual small start would hold it back.
sizes:
  tiny: {model: {layers: 2, width: 128, heads: 4, init_std: 0.06}}
  mini: {model: {layers: 4, width: 256, heads: 4, init_std: 0.04}}
  small: {model: {layers: 4, width: 512, heads: 8}}
  medium: {model: {layers: 8, width: 512, heads: 8}}
  base: {model: {layers: 12, width: 768, heads: 12}}
  large: {model: {layers: 24, width: 1024, heads: 16}}
  xlarge: {model: {layers: 24, width: 2048, heads: 16}}
  xxlarge: {model: {layers: 12, width: 4096, heads: 64}}
