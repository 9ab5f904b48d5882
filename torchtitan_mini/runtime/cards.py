"""This module lists the speeds that the makers of GPUs publish. It imports no torch."""

from dataclasses import dataclass

# The peaks are dense bfloat16 TFLOP/s with float32 sums. The first key found among the words of a GPU's name counts.
# The figures for the GB300, B300, MI325X, MI355X, H800, GH200, H20, A800, L40, L4, A10G, RTX 5090 and RTX PRO 6000 are
# as others quote them, and were not checked against the makers' own sheets.
PEAK_TFLOPS = {
    "H100 PCIE": 756,
    "H800 PCIE": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H800 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "GH200": 989,
    "H20": 148,
    "A100": 312,
    "A800": 312,
    "A10G": 70,
    "GB200": 2500,
    "GB300": 2500,
    "B200": 2250,
    "B300": 2250,
    "L4": 121,
    "L40": 181,
    "L40S": 362,
    "MI300X": 1307,
    "MI325X": 1307,
    "MI355X": 2500,
    "RTX 4090 LAPTOP": None,
    "RTX 4090 D": None,
    "RTX 4090": 165,
    "RTX 5090 LAPTOP": None,
    "RTX 5090 D": None,
    "RTX 5090": 209.5,
    "RTX PRO 6000 BLACKWELL MAX Q": 439,
    "RTX PRO 6000 BLACKWELL SERVER": 500,
    "RTX PRO 6000": 504,
}


@dataclass(frozen=True)
class Rates:
    """Rates are a GPU's peak speeds, in FLOPs or bytes a second."""

    bfloat16: float
    float8: float
    float32: float
    """`float32` is the rate without tensor cores, since the trainer leaves TF32 off."""
    memory: float
    link: float
    """`link` is the bandwidth to the other GPUs of its node, in one direction."""
    host_link: float
    """`host_link` is the bandwidth to the host's memory, in one direction."""


def _rates(name: str, *, float8: int, float32_tflops: float, memory_tbps: float, link: int, pcie: int) -> Rates:
    """Return a GPU's rates. `float8` is a multiple of the bfloat16 peak, and the two links are in GB/s."""
    peak = PEAK_TFLOPS[name]
    assert peak
    return Rates(
        bfloat16=peak * 1e12,
        float8=float8 * peak * 1e12,
        float32=float32_tflops * 1e12,
        memory=memory_tbps * 1e12,
        link=link * 1e9,
        host_link=pcie * 1e9,
    )


# The keys are the names that `plan --card` takes.
RATES = {
    "A100-40GB": _rates("A100", float8=1, float32_tflops=19.5, memory_tbps=1.555, link=300, pcie=32),
    "A100": _rates("A100", float8=1, float32_tflops=19.5, memory_tbps=2.039, link=300, pcie=32),
    "H100": _rates("H100", float8=2, float32_tflops=67, memory_tbps=3.35, link=450, pcie=64),
    "H200": _rates("H200", float8=2, float32_tflops=67, memory_tbps=4.8, link=450, pcie=64),
    "B200": _rates("B200", float8=2, float32_tflops=75, memory_tbps=7.7, link=900, pcie=64),
    "L40S": _rates("L40S", float8=2, float32_tflops=91.6, memory_tbps=0.864, link=32, pcie=32),
    # This GPU cannot write to another GPU, so each byte crosses PCIe twice, through the host.
    "RTX-4090": _rates("RTX 4090", float8=2, float32_tflops=82.6, memory_tbps=1.008, link=16, pcie=32),
}
