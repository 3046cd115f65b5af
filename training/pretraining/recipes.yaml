# Defaults, each section over the ones before: the method, its entry under `sizes`, and then
# `laptop` for tiny, mini and small, or `continued` for --model.
methods:
  bert: {}  # the defaults of the recipe itself
  drbert:
    decoder_layers: 2
    block_masked: true
  roberta:
    tokenizer: byte-level
    vocabulary_size: 50265
    lowercase: false
    samples: full-sentences
    next_sentence: false
    masks: dynamic
    short_share: 0
    betas: [0.9, 0.98]
    bias_correction: true
    decay_from: peak
    max_gradient_norm: null
  mass:
    tokenizer: byte-level
    lowercase: false
    samples: sentences
    next_sentence: false
    masks: dynamic
    short_share: 0
    mask_rate: 0.5
    block_masked: true
    betas: [0.9, 0.98]
    bias_correction: true
    decay_from: peak
sizes:
  mass:  # the paper's two summarisation models
    base: &mass-paper
      steps: 125000
      batch_size: 256
      learning_rate: 5.0e-4
      warmup: 0.08
      samples: full-sentences
      block_size: 64
      mask_rate: 0.15
      block_masked: false
    large: *mass-paper
  bert:
    base: &bert-paper {steps: 1000000, batch_size: 256, learning_rate: 1.0e-4, warmup: 0.01}
    large: *bert-paper
  drbert:
    base: *bert-paper
    large: {<<: *bert-paper, decoder_layers: 4}
  roberta:
    base: {steps: 500000, batch_size: 8192, learning_rate: 6.0e-4, warmup: 0.048}
    large: {steps: 500000, batch_size: 8192, learning_rate: 4.0e-4, warmup: 0.06}
laptop:
  steps: 3000
  batch_size: 32
  max_length: 128
  short_share: 0
  vocabulary_size: 8192
continued:
  steps: 1000
  batch_size: 32
  max_length: 128
  short_share: 0
  dev_samples: 250
  bias_correction: true  # without it, the first updates are large enough to undo pretraining
