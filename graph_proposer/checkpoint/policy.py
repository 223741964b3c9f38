"""Everything that a check can find, and what start-up does about it."""

from enum import Enum, auto


class Action(Enum):
    REFUSE = auto()  # a fault that stops start-up
    LOG = auto()  # a fault that start-up logs, because vLLM may cope, or will say so itself
    WARN = auto()


class Needs(Enum):
    """What a refusal rests on. Where that is absent, start-up only logs the fault."""

    NOTHING = auto()
    KNOWN_CLASS = auto()  # a class of vLLM's that we have no rules for may read the config otherwise
    WEIGHTS = auto()  # a known class, and weights that will load from the files that were read


HARMLESS = True  # vLLM runs such a draft, though badly. With any other fault it may fail to load the draft, or crash


class Finding(Enum):
    """Each row has the code that a report shows. Rows share a code where one kind of problem has several outcomes."""

    # The files.
    UNREADABLE = "unreadable", Action.REFUSE, Needs.NOTHING
    ODD_SETTING = "unreadable", Action.LOG  # vLLM has taken the setting, and the check cannot use it
    DAMAGED_FILE = "damaged_file", Action.REFUSE
    MISSING_FILE = "missing_file", Action.LOG
    NOT_FINITE = "not_finite", Action.REFUSE, Needs.WEIGHTS, HARMLESS
    NOT_INSPECTED = "not_inspected", Action.WARN

    # What the draft is, and which target it is for.
    WRONG_METHOD = "wrong_method", Action.REFUSE, Needs.NOTHING
    WRONG_TARGET = "wrong_target", Action.REFUSE, Needs.NOTHING
    WRONG_WIDTH = "wrong_width", Action.REFUSE
    WRONG_WIDTH_FOR_ANY_CLASS = "wrong_width", Action.REFUSE, Needs.NOTHING
    NO_MTP_HEAD = "no_mtp_head", Action.REFUSE
    UNKNOWN_ARCHITECTURE = "unknown_architecture", Action.REFUSE, Needs.NOTHING
    UNSUPPORTED = "unsupported", Action.REFUSE, Needs.KNOWN_CLASS

    # Its vocabulary.
    WRONG_VOCABULARY = "wrong_vocabulary", Action.REFUSE
    PADDED_VOCABULARY = "padded_vocabulary", Action.WARN
    CANNOT_SHARE = "cannot_share", Action.REFUSE
    MISSING_D2T = "missing_d2t", Action.REFUSE, Needs.WEIGHTS, HARMLESS
    BAD_D2T = "bad_d2t", Action.REFUSE
    D2T_AGAINST_T2D = "bad_d2t", Action.LOG  # vLLM reads only d2t, so the head is sound if t2d is the stale one
    ODD_D2T = "odd_d2t", Action.WARN

    # Its settings.
    AUX_LAYERS = "aux_layers", Action.REFUSE
    AUX_ORDER = "aux_order", Action.REFUSE, Needs.KNOWN_CLASS, HARMLESS
    MISSING_SETTING = "missing_setting", Action.REFUSE, Needs.NOTHING
    IGNORED_SETTING = "ignored_setting", Action.REFUSE, Needs.KNOWN_CLASS, HARMLESS
    SETTING_MADE_GOOD = "ignored_setting", Action.WARN  # by an override, or because the training did not use it either
    AMBIGUOUS_SETTING = "ambiguous_setting", Action.REFUSE, Needs.KNOWN_CLASS, HARMLESS
    SETTING_BY_DEFAULT = "ambiguous_setting", Action.WARN
    UNLISTED_LAYERS = "unlisted_layers", Action.REFUSE, Needs.NOTHING
    DEFAULT_ROPE = "default_rope", Action.WARN
    FEW_POSITIONS = "few_positions", Action.WARN
    UNTRAINED_K = "untrained_k", Action.WARN

    # Its tensors.
    MISSING_TENSORS = "missing_tensors", Action.REFUSE
    WRONG_SHAPE = "wrong_shape", Action.REFUSE
    LEFT_OVER_TENSORS = "left_over_tensors", Action.REFUSE
    PERHAPS_LEFT_OVER = "left_over_tensors", Action.LOG  # of an MTP head or a quantizer, whose loader may skip them
    IGNORED_TENSORS = "ignored_tensors", Action.REFUSE, Needs.WEIGHTS, HARMLESS
    PERHAPS_IGNORED = "ignored_tensors", Action.LOG  # biases that Ascend's quantizer may have added
    TENSORS_MADE_GOOD = "ignored_tensors", Action.WARN  # by an override

    # The server, as `check` foresees it.
    UNSUPPORTED_TARGET = "unsupported_target", Action.REFUSE, Needs.NOTHING
    EMPTY_SHORTLIST = "empty_shortlist", Action.REFUSE, Needs.NOTHING
    STRICT = "strict", Action.REFUSE, Needs.NOTHING
    REFUSED_BY_VLLM = "refused_by_vllm", Action.REFUSE, Needs.NOTHING
    STOCK_METHOD = "stock_method", Action.WARN
    IGNORED_SCHEDULE = "ignored_schedule", Action.WARN

    def __init__(self, code: str, action: Action, needs: Needs = Needs.WEIGHTS, is_harmless: bool = False) -> None:
        self.code = code
        self.action = action
        self.needs = needs
        self.is_harmless = is_harmless
