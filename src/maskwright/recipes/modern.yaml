# ModernBERT (Warner et al., 2024), trained with Muon.
tokenizer: bpe
model: {family: modernbert, norm_eps: 1.0e-5, mean_pooling: true}
# Without its random targets the loss falls sooner, but taggers lose up to five points.
objective: {names: [mlm], mask_rate: 0.3, repeat_weight: 0.3, pooled_weight: 0.5}
optimizer: {name: muon, base_lr: 4.0e-3, muon_lr_ratio: 2.5, muon_transform: true}
schedule: {shape: wsd, warmup_share: 0.03}
fast: {matching_init: true, topic_init: true, subword_init: true}
sizes:
  tiny:
    model: {layers: 2, width: 128, heads: 4, ffn_width: 128}
    # Two layers learn mostly from a target's neighbours. With those kept in sight, more targets pay.
    objective: &spread {mask_rate: 0.4, spread_targets: true, mask_keep_random: [0.85, 0.075, 0.075]}
    optimizer: {muon_steps: 3}
  tiny-wide:
    # Tasks gain more from longer word vectors, and from heads of 64, than the validation loss does.
    model: {layers: 2, width: 192, heads: 3, ffn_width: 192}
    objective: *spread
    optimizer: {muon_steps: 3}
  mini: {model: {layers: 4, width: 256, heads: 4}}
  small: {model: {layers: 6, width: 384, heads: 6}}
  medium: {model: {layers: 12, width: 512, heads: 8}}
  base: {model: {layers: 22, width: 768, heads: 12, ffn_width: 1152}, seq_len: 512}
  large: {model: {layers: 28, width: 1024, heads: 16, ffn_width: 2624}, seq_len: 512}
