"""The EAGLE-3 heads that most engine tests run, by how many of their drafts are accepted."""

from tests.engine import models
from tests.support.heads import EVERY_VARIANT, random_head

HEADS = {
    "none": random_head(),  # with its own embedding and a reduced vocabulary
    "some": models.partial_head(),
    "all": models.perfect_head(),
    "variants": random_head(**EVERY_VARIANT),
}
