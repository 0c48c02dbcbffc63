"""Runs the command line, and prints last how many times over it has read the source's shards.

python -m benchmarks.counted SOURCE_FOLDER ARGUMENT...
"""

import sys
from pathlib import Path

from quantize.cli import main
from quantize.source import watch


def counted_main(source: Path) -> int:
    shards = {path.resolve() for path in source.glob("model*.safetensors")}
    reads: list[tuple[Path, int]] = []
    read_into, file_sha256 = watch.Watch.read_into, watch.file_sha256

    def counted(self: watch.Watch, path: Path, offset: int, buffer: memoryview) -> int:
        reads.append((path, len(buffer)))
        return read_into(self, path, offset, buffer)

    def hashed(path: Path) -> str:
        reads.append((path, path.stat().st_size))
        return file_sha256(path)

    watch.Watch.read_into, watch.file_sha256 = counted, hashed
    status = main()
    of_source = {path for path in {path for path, _ in reads} if path.resolve() in shards}
    print(sum(size for path, size in reads if path in of_source) / sum(path.stat().st_size for path in shards))
    return status


if __name__ == "__main__":
    sys.exit(counted_main(Path(sys.argv.pop(1))))
