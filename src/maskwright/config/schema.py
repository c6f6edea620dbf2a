"""Every setting: its type, its description and where it applies. Flags and Python keywords are made from these.

None means "choose for me"; a run stores what was chosen.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from maskwright import units
from maskwright.config.architecture import Architecture, Embedding, ModelConfig
from maskwright.config.fields import (
    DISTILLING,
    FINETUNING,
    PRETRAINING,
    READING,
    TOKENIZER_KINDS,
    TOKENIZING,
    TRAINING,
    UNREPORTED,
    WRITING,
    Count,
    Dropout,
    Duration,
    Keyword,
    Length,
    Names,
    Positive,
    SettingsGroup,
    Share,
    Use,
    Weight,
    Whole,
    chosen,
    given,
    interval,
    listed,
    one_character,
    sums_to_one,
)
from maskwright.config.tasks import TASKS, known_task

BUDGET = ("steps", "tokens", "epochs", "time")
ObjectiveName = Literal["mlm", "nsp", "sop", "clm", "tlm", "phrases", "rtd", "contrastive"]
Device = Literal["auto", "cpu", "cuda", "xpu", "mps", "xla"]
Tracker = Literal["wandb", "mlflow"]
Interval = Annotated[int | str, BeforeValidator(interval)]
Character = Annotated[str, AfterValidator(one_character)]


def _predicts_words(run: Mapping[str, Any]) -> bool:
    return "task" not in run and "contrastive" not in run["objective.names"]


def _has_new_embeddings(run: Mapping[str, Any]) -> bool:
    return "from" not in run or run.get("tokenizer") in TOKENIZER_KINDS


def _has_examples(run: Mapping[str, Any]) -> bool:
    return "task" in run or "phrases" in run["objective.names"]


_FREE = Use(on_resume="free")
_KEPT = Use(on_resume="kept")
_FROM_SCRATCH = Use(when=lambda run: "from" not in run)
_WITH_COUNTS = Use(when=lambda run: _has_new_embeddings(run) and run["fast.cooccurrence_init"], added_later=True)
_FOR_MUON = Use(when=chosen("optimizer.name", "muon"))
_FOR_REGRESSION = Use(FINETUNING, when=chosen("task", "regress"), added_later=True)
_FOR_TAGS = Use(FINETUNING, when=chosen("task", "tag"), added_later=True)
_SCORING = (*FINETUNING, "evaluate")
_FOR_CLASSIFIERS = Use(
    (*_SCORING, "predict"),
    flag=True,
    flag_in=("finetune", "evaluate", "predict"),
    tasks=("classify", "regress", "multilabel"),
    added_later=True,
)
_FROM_LABELS = ("finetune",)
_PAIR_TASKS = ("classify", "regress", "multilabel", "embed")
_COLUMN_TASKS = (*_PAIR_TASKS, "tag")


class ObjectiveSettings(SettingsGroup):
    names: Annotated[list[ObjectiveName], BeforeValidator(listed), Field(min_length=1)] = ["mlm"]
    """Masked, causal and translation LM (`mlm`, `clm`, `tlm`); next sentence and sentence order (`nsp`, `sop`);
    phrase sentiment (`phrases`); replaced-token detection (`rtd`); matching two crops (`contrastive`)."""
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Share of each sequence that is predicted."""
    max_predictions: Count | None = None
    """A cap on predictions per sequence."""
    mask_keep_random: Annotated[list[Share], BeforeValidator(listed), AfterValidator(sums_to_one)] = [0.8, 0.1, 0.1]
    """Shares of the predicted tokens that are masked, kept and replaced at random."""
    whole_words: bool = False
    """Mask all of a word's tokens together."""
    max_ngram: Count = 1
    """Mask spans of up to this many words, n with a probability proportional to 1/n."""
    spread_targets: Annotated[bool, Use(added_later=True)] = False
    """Keep targets apart, so that most have both neighbours in sight at a high `mask_rate`. It weakens
    `rare_word_power` and `lexicon_boost`."""
    rare_word_power: Weight = 0.0
    """Choose tokens in proportion to count to the minus this power (XLM's `sample_alpha`)."""
    short_rate: Annotated[Share, Use(when=chosen("objective.names", "nsp", "sop"))] = 0.0
    """Share of sentence pairs that aim at a random, shorter length."""
    language_power: Share = 1.0
    """Draw languages in proportion to their size to this power; 0 draws them equally."""
    repeat_weight: Annotated[Weight, Use(added_later=True)] = 0.0
    """Weight of repeat detection, an auxiliary loss: does each token occur again? Needs two layers."""
    pooled_weight: Annotated[Weight, Use(added_later=True)] = 0.0
    """Weight of the pooled loss, an auxiliary one that keeps a text's words readable from the mean of its states."""
    rtd_weight: Annotated[Positive, Use(when=chosen("objective.names", "rtd"))] = 50.0
    """Weight of replaced-token detection, beside 1 for its generator's masked LM."""
    lexicon: str | None = None
    """Opinion words to mask more often: SentiWordNet's file, or one word a line."""
    lexicon_boost: Annotated[Positive, Use(when=given("objective.lexicon"))] = 4 / 3
    """How much more often."""


class OptimizerSettings(SettingsGroup):
    name: Literal["muon", "adamw", "lamb"] = "adamw"
    """`muon` trains the blocks' matrices with Muon and the rest with AdamW."""
    base_lr: Positive = 2e-3
    """Without `lr`: the peak learning rate at width 128, scaled down for wider models."""
    muon_lr_ratio: Annotated[Positive, _FOR_MUON] = 1.25
    """Muon's learning rate as a multiple of `lr`."""
    muon_steps: Annotated[Count, Use(when=_FOR_MUON.when, added_later=True)] = 5
    """Muon's Newton-Schulz iterations. Fewer than five start from rescaled rows, which makes up for about two."""
    muon_transform: Annotated[bool, Use(when=_FOR_MUON.when, added_later=True)] = False
    """Use Muon also for the matrix between the encoder and the output layer."""
    word_lr_ratio: Annotated[Positive, Use(added_later=True)] = 1.0
    """AdamW's learning rate for the word embeddings as a multiple of `lr`. Fine-tuning raises it for large ones."""
    lazy_words: Annotated[bool, Use(FINETUNING, added_later=True)] = False
    """Give the word embeddings no momentum or decay, so that a step changes only its own words. A new run does."""
    momentum: Annotated[Dropout, _FOR_MUON] = 0.9
    """Muon's momentum."""
    beta1: Dropout = 0.9
    """Decay of Adam's first moment."""
    beta2: Dropout = 0.98
    """Decay of Adam's second moment."""
    eps: Positive = 1e-6
    """Adam's epsilon."""
    weight_decay: Weight = 0.01
    """Decoupled; never applied to biases and norms."""
    clip: Weight = 1.0
    """Largest global gradient norm; 0 switches clipping off."""


class ScheduleSettings(SettingsGroup):
    shape: Literal["wsd", "polynomial", "inverse-sqrt", "constant"] = "polynomial"
    """What follows the warm-up; `wsd` holds the learning rate, then decays it linearly."""
    warmup_share: Annotated[Share, Use(when=lambda run: "warmup" not in run)] = 0.06
    """Without `warmup`: its share of the planned steps."""
    decay_share: Annotated[float, Field(gt=0, le=1), Use(when=chosen("schedule.shape", "wsd"))] = 0.5
    """`wsd`: share of the budget spent decaying."""
    power: Annotated[Positive, Use(when=chosen("schedule.shape", "polynomial"))] = 1.0
    """`polynomial`: the exponent."""


class Fast(SettingsGroup):
    unpadded: Annotated[bool, Use(when=_predicts_words)] = True
    """Pack sequences with running text, rather than with one padded document each. Sentence pairs are padded."""
    neighbour_init: Annotated[bool, _FROM_SCRATCH] = True
    """Start each attention head looking at a neighbouring token."""
    matching_init: Annotated[bool, Use(when=_FROM_SCRATCH.when, added_later=True)] = False
    """With `neighbour_init`: start one head looking for equal tokens, and `[CLS]` reading whole segments."""
    cooccurrence_init: Annotated[bool, Use(when=_has_new_embeddings)] = True
    """Start embeddings from the corpus's co-occurrence counts, and the output bias from word frequencies."""
    topic_init: Annotated[bool, _WITH_COUNTS] = False
    """With `cooccurrence_init`: give half of each embedding to the passages that the word occurs in."""
    subword_init: Annotated[bool, _WITH_COUNTS] = False
    """With `cooccurrence_init`: start rare tokens near those that are spelt alike, and mark capitals and digits."""
    sampled_softmax: Annotated[bool | None, Use(when=_predicts_words)] = None
    """Score a sample of the vocabulary; by default where that pays."""
    exact_share: Annotated[Share, Use(PRETRAINING, when=_predicts_words, added_later=True)] = 0.07
    """With `sampled_softmax`: the last share of training, which scores the whole vocabulary. A new run has 0.01."""
    compile: Annotated[bool | None, _FREE] = None
    """Use `torch.compile`; by default on CUDA when the budget repays it."""
    variable_length: Annotated[bool | None, _FREE] = None
    """When compiled, skip attention between documents and beyond local windows; by default on CUDA from 512 tokens."""
    cuda_graph: Annotated[bool | None, _FREE] = None
    """Replay each update as one CUDA graph; by default on one GPU, where steps would wait for the host."""
    cpu_workers: Annotated[bool, _FREE] = True
    """On a CPU, give each thread its own sequences, where the model is small enough for that to pay."""
    packed_examples: Annotated[bool, Use(FINETUNING, added_later=True)] = False
    """Put several examples in a sequence, rather than pad each. A new run does."""


class Phase(SettingsGroup):
    share: Positive = 1.0
    """This phase's part of the budget, relative to the other phases'."""
    seq_len: Length | None = None
    """By default the run's."""
    batch_size: Count | None = None
    """By default as many tokens per step as the run's."""
    lr: Positive | None = None
    """By default the run's."""
    warmup: Whole | None = None
    """By default the run's."""


class Budget(NamedTuple):
    """How long to train, in one of `BUDGET`'s units. Time is in seconds."""

    unit: str
    amount: float


class ResolvedPhase(NamedTuple):
    seq_len: int
    batch_size: int
    lr: float
    warmup: int | None


class ReadingSettings(SettingsGroup):
    """How files become a corpus."""

    tokenizer: Annotated[str | None, Use(TOKENIZING, flag="KIND|NAME|PATH")] = None
    """`wordpiece`, `bpe`, `unigram` or `char` to train one; or a file, a folder or a Hub model. By default the
    recipe's kind, `char` for text without words, or the starting model's own."""
    vocab_size: Annotated[Count | None, Use(TOKENIZING, flag="N")] = None
    """Vocabulary size of a trained tokenizer; by default from the amount of text."""
    lowercase: Annotated[bool | None, Use(WRITING, flag=True)] = None
    """Lower-case the text. By default only for a vocabulary file that has no capitals, or a classifier whose training
    texts have none."""
    text_column: Annotated[str | None, Use(READING, flag="NAME", tasks=_COLUMN_TASKS)] = None
    """The column or JSON field that holds the text."""
    documents: Annotated[Literal["auto", "blank-line", "line", "file"], Use(TOKENIZING, flag=True)] = "auto"
    """What ends a document in plain text."""
    sentences: Annotated[Literal["auto", "line", "split"], Use(TOKENIZING, flag=True)] = "auto"
    """Whether each line is a sentence, or is split into sentences."""
    encoding: Annotated[str | None, Use(READING, flag="NAME")] = None
    """For files that are not UTF-8 and have no byte-order mark, such as `cp1252`. It overrides a web page's own."""
    file_format: Annotated[Keyword | None, Use(READING, flag="NAME")] = None
    """`text`, `jsonl`, `csv`, `parquet`, `html`, `fasta` and so on; by default from a file's name and first bytes."""
    sheet: Annotated[str | None, Use(READING, flag="NAME")] = None
    """The sheet of a workbook that has several with data."""
    delimiter: Annotated[Character | None, Use(READING, flag="CHAR")] = None
    """What separates a table's cells: one character, or `tab`, `comma`, `semicolon` or `pipe`. `space` separates
    only each line's first word."""
    header: Annotated[bool | None, Use(READING, flag=True)] = None
    """Whether a table's first row names its columns."""
    skip_rows: Annotated[Whole | None, Use(READING, flag="N")] = None
    """Lines above a table, such as a title."""
    quotes: Annotated[bool | None, Use(READING, flag=True)] = None
    """Whether quote marks enclose a table's cells, or are part of the text."""
    convert_annotations: Annotated[bool, Use(("finetune",))] = True
    """Recognise annotation tools' exports, and tables with a word in each row. Otherwise each row is an example."""
    language: Annotated[str | None, Use((*READING, "fill"), flag="CODE")] = None
    """The language of text whose source names none, such as `de`."""
    dedup: Annotated[bool, Use(TOKENIZING, flag=True)] = False
    """Leave out documents that repeat an earlier one or a validation document, exactly or nearly."""
    add_words: Annotated[str | None, Use(TOKENIZING, flag="FILE|N")] = None
    """Words to add to the tokenizer: a file with one a line, or a number of those that save most tokens."""
    max_unknown: Annotated[Share, Use(TOKENIZING, flag="SHARE")] = 0.2
    """Refuse a tokenizer that makes a larger share of the tokens unknown."""
    workers: Annotated[Count | None, Use(TOKENIZING, flag="N", on_resume="free")] = None
    """Tokenizing processes; by default one per core."""


class FinetuneSettings(SettingsGroup):
    """Fine-tuning: how examples are found in files, and how the head is made."""

    task: Annotated[
        Keyword | None, AfterValidator(known_task), Use(FINETUNING, flag="|".join(TASKS), flag_in=_FROM_LABELS)
    ] = None
    """What to learn; by default inferred from the training file."""
    label_column: Annotated[str | None, Use(_SCORING, flag="NAME", tasks=_COLUMN_TASKS)] = None
    """The column to predict; or one for each label, with commas."""
    pair_column: Annotated[str | None, Use((*_SCORING, "predict"), flag="NAME", tasks=_PAIR_TASKS)] = None
    """The column with each pair's second text."""
    negative_columns: Annotated[Names, Use(FINETUNING, tasks=("embed",))] = []
    """`embed`: the columns with texts that do not match the first."""
    label_separator: Annotated[str | None, Use(FINETUNING, tasks=("multilabel",))] = None
    """`multilabel`: what separates the labels in a cell that is no list."""
    classes: Annotated[Literal[2, 3, 5], Use(tasks=("phrases",))] = 5
    """`phrases`: sentiment classes to train on."""
    random_weights: Annotated[bool, Use(_FROM_LABELS)] = False
    """Take only the model's shape and tokenizer, to see what its pretraining is worth."""
    stride: Annotated[Count, Use(FINETUNING, tasks=("answer",))] = 128
    """`answer`: tokens between the starts of a long passage's windows."""
    fit_head: Annotated[bool, Use(_FROM_LABELS, added_later=True)] = False
    """Fit the head on the frozen encoder before training. A new run does, unless from random weights."""
    freeze_words: Annotated[bool, Use(FINETUNING, added_later=True)] = False
    """Leave the word embeddings as they are. A new run does, unless it tags, or its encoder is small or random."""
    calibrate: Annotated[bool, Use(FINETUNING, added_later=True)] = False
    """Scale the exported logits so that probabilities are true on the validation set. A new run does."""
    target_mean: Annotated[float, _FOR_REGRESSION] = 0.0
    """`regress`: what is taken from each label in training. A new run takes their mean."""
    target_std: Annotated[Positive, _FOR_REGRESSION] = 1.0
    """`regress`: what each label is then divided by. A new run takes their standard deviation."""
    windows: Annotated[bool, _FOR_CLASSIFIERS] = False
    """Read a classifier's long texts whole, in windows whose logits are averaged, rather than cut them. A new run does,
    and a model goes on as it was trained."""
    key_sentence: Annotated[
        Literal["first", "last", "neither"], Use(FINETUNING, when=lambda run: run.get("windows", False))
    ] = "neither"
    """With `windows`: the sentence of a long text that is read again alone, and counts for half. A new run takes one
    that tells the labels apart better than the whole text does."""
    ordered_tags: Annotated[bool, _FOR_TAGS] = False
    """`tag`: predict only sequences in which every entity is whole. A new run on entities does."""
    tag_every_token: Annotated[bool, _FOR_TAGS] = False
    """`tag`: give each token a tag, and not each word. A new run does, if many of its spans cut through words."""
    tagging: Annotated[Literal[1, 2], _FOR_TAGS] = 1
    """`tag`: version of the rules that turn split words and their tags into sequences. A new run has the latest."""
    sampling: Annotated[Literal[1, 2], Use(when=_has_examples, added_later=True)] = 1
    """Version of the rules that hold examples out and order them. A new run has the latest."""


class DistillSettings(SettingsGroup):
    """Distilling: how small the student is, and what it learns from."""

    speedup: Annotated[float | None, Field(gt=1), Use(DISTILLING, flag="N")] = None
    """How many times as fast as its teacher the student must be, before int8; by default 4 or 5.5, by the CPU."""
    unlabelled: Annotated[list[str], Use(DISTILLING, flag="TEXT")] = []
    """More texts for the teacher to label: files, folders or globs, with one text a line or a row."""
    label_map: Annotated[str | None, Use(DISTILLING, flag="0=NAME,1=NAME")] = None
    """The teacher's label for each of the files'."""
    variants: Annotated[Whole | None, Use(DISTILLING)] = None
    """Copies of each text, with some tokens replaced, that the teacher labels too; by default more for less text."""
    trim_vocabulary: Annotated[bool, Use(DISTILLING)] = True
    """Drop the tokens that text like the student's will hardly have, if that makes it a fifth smaller."""


class Settings(ReadingSettings, FinetuneSettings, DistillSettings):
    format: Annotated[Literal[1], UNREPORTED] = 1
    """Version of this file format."""
    text: Annotated[list[str], Use(READING)] = []
    """The training files, or a prepared corpus."""
    recipe: Annotated[Keyword | None, Use(TOKENIZING, flag="NAME", flag_in=PRETRAINING)] = None
    """`modern`, `bert`, `roberta`, `albert`, `xlm`, `sentibert`, `electra` or `embed`; by default `modern`, or the
    starting model's."""
    size: Annotated[Keyword | None, Use(flag="NAME", flag_in=PRETRAINING)] = None
    """`tiny`, `mini`, `small`, `medium`, `base` or `large`, and for `modern` also `tiny-wide`; by default from the
    corpus, budget and hardware."""
    from_: Annotated[str | None, Use(flag="MODEL", flag_in=PRETRAINING)] = Field(default=None, alias="from")
    """A run, a Transformers folder or a Hub model to continue from."""
    valid: Annotated[str | None, Use(WRITING, flag="TEXT")] = None
    """Validation text or examples; by default a share of the training ones."""
    valid_language: Annotated[str | None, Use(FINETUNING, flag="CODE")] = None
    """XLM: language of the validation file, if it is not `language`."""
    steps: Annotated[Count | None, Use(flag="N", on_resume="can grow")] = None
    """Budget in steps."""
    tokens: Annotated[Count | None, Use(flag="N", on_resume="can grow")] = None
    """Budget in tokens, such as 500M."""
    epochs: Annotated[Positive | None, Use(flag="N", on_resume="can grow")] = None
    """Budget in epochs."""
    time: Annotated[Duration | None, Use(flag="90s|20m|24h", on_resume="can grow")] = None
    """Budget in wall-clock time."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Use(flag="N")] = 0
    """Seeds the weights, the order of sequences, the masks and dropout."""
    seq_len: Annotated[Length, Use((*TRAINING, "evaluate"), flag="N")] = 128
    """Tokens in a sequence; by default what suits the recipe, the examples or the model."""
    batch_size: Annotated[Count | None, Use(flag="N")] = None
    """Sequences per step, over all devices."""
    lr: Annotated[Positive | None, Use(flag="X")] = None
    """Peak learning rate."""
    warmup: Annotated[Whole | None, Use(flag="STEPS")] = None
    """Steps of linear warm-up."""
    model: Architecture = Field(default_factory=Architecture)
    objective: Annotated[ObjectiveSettings, Use(when=_predicts_words)] = Field(default_factory=ObjectiveSettings)
    embedding: Annotated[Embedding, Use(when=given("embedding.pooling"))] = Field(default_factory=Embedding)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    fast: Fast = Field(default_factory=Fast)
    phases: list[Phase] = []
    """Stretches of training, in order, each with its own warm-up and decay."""

    device: Annotated[Device, Use((*TRAINING, "evaluate", "predict"), flag=True, on_resume="free")] = "auto"
    """Where to run. `cuda` also means ROCm."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], _FREE] = "auto"
    """`auto` is bf16 on accelerators, scaled fp16 on older GPUs; on a CPU fp32, or with `time` bf16 if it is faster."""
    processes: Annotated[Count | None, Use(flag="N", on_resume="free")] = None
    """Processes on this machine; by default one per accelerator."""
    threads: Annotated[Count | None, _FREE] = None
    """CPU threads per process."""
    micro_batch: Annotated[Count | None, _FREE] = None
    """Sequences per forward pass; by default as many as fit."""
    activation_checkpointing: Annotated[bool | None, _FREE] = None
    """Recompute activations to save memory; by default only if one sequence would not fit."""
    shard: Annotated[bool | None, _FREE] = None
    """Divide the weights and the optimizer's state over the ranks (FSDP2); by default if a replica would not fit."""
    save_every: Annotated[Interval, Use(flag="10m|STEPS", on_resume="free")] = "5m"
    """Time or steps between checkpoints."""
    keep_checkpoints: Annotated[Count, _KEPT] = 2
    """Newest checkpoints kept, beside the last healthy one and the one before the decay."""
    eval_every: Annotated[Count | None, _FREE] = None
    """Steps between validations; by default often at first, then 20 times a run."""
    stall_timeout: Annotated[Duration, Use(WRITING, flag="TIME", on_resume="free")] = "10m"
    """Fail after this long without progress, or without a rank."""
    max_rollbacks: Annotated[Whole, _FREE] = 3
    """Recoveries from divergence before giving up."""
    patience: Annotated[Count | None, _KEPT] = None
    """Stop after this many validations without a new best."""
    keep_best: Annotated[bool, _KEPT] = False
    """Export the best checkpoint on validation, rather than the last. A new run from another model does."""
    tracker: Annotated[list[Tracker], BeforeValidator(listed), Use(flag=True, on_resume="free")] = []
    """Experiment trackers that get the run's settings, losses and scores."""

    @property
    def command(self) -> str:
        """The command that made a run with these settings."""
        return "distill" if self.speedup else "finetune" if self.task else "pretrain"

    @property
    def longest_row(self) -> int:
        return max(phase.seq_len or self.seq_len for phase in self.phases or [Phase()])

    @property
    def embeds(self) -> bool:
        """Whether the run trains an embedding model."""
        return self.task == "embed" or "contrastive" in self.objective.names

    @property
    def has_budget(self) -> bool:
        return any(getattr(self, unit) for unit in BUDGET)

    @property
    def budget(self) -> Budget:
        if self.time:
            return Budget("time", units.parse_duration(self.time))
        unit = next(unit for unit in BUDGET if getattr(self, unit))
        return Budget(unit, getattr(self, unit))

    def phase_list(self) -> list[ResolvedPhase]:
        """Return the phases, with the run's values filled in."""
        assert self.batch_size and self.lr
        phases = []
        for phase in self.phases or [Phase()]:
            seq_len = phase.seq_len or self.seq_len
            batch_size = phase.batch_size or max(1, self.batch_size * self.seq_len // seq_len)
            warmup = self.warmup if phase.warmup is None else phase.warmup
            phases.append(ResolvedPhase(seq_len, batch_size, phase.lr or self.lr, warmup))
        return phases


class ResolvedSettings(Settings):
    """A run's settings once the planner has chosen everything that training needs."""

    batch_size: Count
    lr: Positive
    model: ModelConfig
