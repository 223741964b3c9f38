"""An old and a new target, a head that borrows from them, and two ways to load weights into a live engine."""

import pytest

from tests.engine import models
from tests.support.heads import random_head

SHARED = {"embed_tokens.weight": "model.embed_tokens.weight", "lm_head.weight": "lm_head.weight"}
OWN = models.without_shared(random_head(draft_vocab_size=models.VOCAB))


def target(name):
    tensors = models.target().tensors
    rolled = {key: tensors[key].roll(shift, 0) for shift, key in enumerate(SHARED.values(), 1)}
    return models.target()._replace(tensors=tensors | (rolled if name == "new" else {}))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("reloads")
    saved = {"old": target("old"), "new": target("new"), "head": OWN}
    return {name: models.save(checkpoint, root / name) for name, checkpoint in saved.items()}


def reload(server, path):
    server.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def load(server, getter, checkpoint):
    server.llm.collective_rpc(lambda worker: getattr(worker, getter)().load_weights(checkpoint.tensors.items()))
