import argparse
import contextlib
from pathlib import Path

from scripts import fakestore


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.fakestore",
        description=fakestore.__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("root", type=Path)
    parser.add_argument("--port", type=int, default=9023, help="0 picks a free one")
    parser.add_argument("--latency-ms", type=float, default=0, help="wait before every reply")
    parser.add_argument("--stream-mbps", type=float, default=0, help="MB/s per reply; 0 is no cap")
    server = fakestore.Server(**vars(parser.parse_args()))
    print(server.url, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
