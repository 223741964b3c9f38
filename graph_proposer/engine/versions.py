"""The versions that graph-proposer runs on. Its package metadata names none, so that pip never replaces one."""

from importlib.metadata import version

from packaging.specifiers import SpecifierSet
from packaging.version import Version

# vLLM calls its speculator interface experimental, so each minor release is a port: see docs/architecture.md.
SUPPORTED = {"vllm": ">=0.35,<0.37", "torch": ">=2.13"}


def check_versions() -> None:
    for package, wanted in SUPPORTED.items():
        found = version(package)
        if Version(found).base_version not in SpecifierSet(wanted):
            raise ValueError(
                f"graph-proposer needs {package}{wanted}, and {package} {found} is installed. "
                "Install a supported version, or use the stock method: drop the 'graph_' from its name."
            )
