"""Where the time of one run went."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelTime:
    """One launch. `operator` is the model's operator that the kernel is built around; `start_ms` is on the device's
    clock, from the run's first command."""

    name: str
    operator: str
    layers: tuple[str, ...]
    shape: tuple[int, ...]
    schedule: str
    tuned: bool
    start_ms: float
    ms: float
    flops: int
    nbytes: int
    source: str

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.ms / 1e6 if self.ms else 0.0

    @property
    def gbytes(self) -> float:
        """GB/s, counting each input and output once."""
        return self.nbytes / self.ms / 1e6 if self.ms else 0.0


@dataclass(frozen=True)
class Span:
    """A transfer ("upload", "download") or work on the "host"."""

    kind: str
    layers: tuple[str, ...]
    start_ms: float
    ms: float


@dataclass(frozen=True)
class Profile:
    """The times of one run."""

    device: str
    kernels: tuple[KernelTime, ...]
    spans: tuple[Span, ...]
    total_ms: float
    """The whole call, on the host's clock."""

    @property
    def kernel_ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    @property
    def queue_ms(self) -> float:
        """From the first kernel's start to the last one's end."""
        return self.kernels[-1].start_ms + self.kernels[-1].ms - self.kernels[0].start_ms if self.kernels else 0.0

    @property
    def gap_ms(self) -> float:
        """The part of `queue_ms` that no kernel, transfer or host layer accounts for."""
        start = self.kernels[0].start_ms if self.kernels else 0.0
        between = sum(span.ms for span in self.spans if start <= span.start_ms < start + self.queue_ms)
        return max(self.queue_ms - self.kernel_ms - between, 0.0)

    @property
    def upload_ms(self) -> float:
        return self._total("upload")

    @property
    def download_ms(self) -> float:
        return self._total("download")

    @property
    def host_ms(self) -> float:
        return self._total("host")

    def _total(self, kind: str) -> float:
        return sum(span.ms for span in self.spans if span.kind == kind)

    @property
    def by_operator(self) -> dict[str, float]:
        """Kernel time in ms for each operator, the costliest first."""
        totals: dict[str, float] = {}
        for kernel in self.kernels:
            totals[kernel.operator] = totals.get(kernel.operator, 0.0) + kernel.ms
        return dict(sorted(totals.items(), key=lambda item: -item[1]))
