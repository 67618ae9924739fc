from arrayfs.core.api.datasets.sources.detect import open_source
from arrayfs.core.api.datasets.sources.source import Options, ReadState
from arrayfs.core.stores.sources import Access


class Read:
    """All that a source gives."""

    def __init__(self, location, access=None, **options):
        self.warnings = []
        state = ReadState(Options(**options), access or Access(), self.warnings.append)
        source = open_source(str(location), state)
        self.total = source.total
        self.pairs = list(source.rows)
        self.keys = [key for key, _ in self.pairs]
        self.rows = [row for _, row in self.pairs]
        self.by_key = dict(self.pairs)
        self.said = "\n".join(self.warnings)


def fill(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def read_file(folder, name, data, **options):
    return Read(fill(folder, {name: data}) / name, **options)
