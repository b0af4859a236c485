import re
from pathlib import Path

from setuptools import find_packages, setup

SOURCE = (Path(__file__).parent / "torchrl_safe" / "__init__.py").read_text(encoding="utf-8")
EXAMPLES = ["gymnasium>=1.3", "lbforaging>=2.0", "matplotlib", "scipy>=1.15", "tqdm", "tyro"]
EXAMPLES += ["filelock>=3.13", "pettingzoo>=1.25", "pygame-ce", "tensorboard", "typeguard>=4"]
REPORT = ["filelock>=3.13", "matplotlib>=3.6", "pyyaml", "scipy>=1.15"]
# Hydra 1.4 reads a choice with a slash, such as BenchMARL's `model: layers/mlp`, in another way.
HYDRA = "hydra-core>=1.3,<1.4"
EXPORT = ["onnx", "onnxruntime", "onnxscript"]

setup(
    name="torchrl_safe",
    version=re.findall(r'__version__ = "(.+)"', SOURCE)[0],
    description="Masking for TorchRL that changes no output, no metric and no gradient",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=find_packages(include=["torchrl_safe*"]),
    package_data={"torchrl_safe": ["py.typed"]},
    install_requires=["torch>=2.7", "tensordict>=0.11", "torchrl>=0.11,<0.16"],
    extras_require={
        "examples": EXAMPLES,
        "export": EXPORT,
        "gym": ["gymnasium>=1.0"],
        "pettingzoo": ["pettingzoo>=1.25"],
        "jaxmarl": ["gymnasium>=1.0", "jaxmarl>=0.2,<0.3"],
        "llm": ["transformers", "tqdm", "tyro"],
        "report": REPORT,
        "benchmarl": [
            *REPORT,
            HYDRA,
            "benchmarl>=1.5.2,<1.6",
            "pettingzoo>=1.25",
            "pygame-ce",
            "vmas",
        ],
        "smax": [*EXAMPLES, "jaxmarl>=0.2,<0.3"],
        "test": [*EXAMPLES, *EXPORT, HYDRA, "hypothesis", "pytest", "pytest-xdist"],
        "dev": ["build", "mkdocs<2", "mkdocstrings[python]", "mypy", "peft", "ruff"],
    },
)
