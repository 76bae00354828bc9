"""These tests run on the GPU when torch sees one, and otherwise on the CPU."""

import pytest

import tek.debug
from tek.pytorch.tests.conftest import _seeded, device, recipe  # noqa: F401


class Session:
    """nvdlfw-inspect, with every statistic kept as {(name, iteration): value}."""

    def __init__(self, api, folder):
        self.api, self.folder, self.logged = api, folder, {}

    def start(self, layers=".*", folders=(), **features):
        from nvdlfw_inspect.logging import BaseLogger

        class Keeper(BaseLogger):
            def log_scalar(_, name, value, iteration, **kwargs):
                assert (name, iteration) not in self.logged
                self.logged[name, iteration] = value

        section = {"enabled": True, "layers": {"layer_name_regex_pattern": layers}}
        section["transformer_engine"] = {name: {"enabled": True, **keys} for name, keys in features.items()}
        self.api.end_debug()
        self.logged.clear()
        self.api.initialize({"section": section}, [*folders, tek.debug.FEATURES_DIR], Keeper(), str(self.folder))

    def step(self):
        """The statistics of the step that this ends, by name."""
        known = set(self.logged)
        self.api.step()
        return {key[0]: value for key, value in self.logged.items() if key not in known}


@pytest.fixture
def session(tmp_path):
    api = pytest.importorskip("nvdlfw_inspect.api")
    yield Session(api, tmp_path)
    api.end_debug()
