"""The README's example."""

import re
import subprocess
import sys
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"


def test_it_prints_what_its_comments_say_each_time_that_it_is_run(daemons):
    daemon = daemons("embedded", port=True)
    [example] = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    program = example.replace("http://127.0.0.1:19531", daemon.port_uri)
    environment = daemon.environment() | {"MILVUS_QUEUE_SOCKET": str(daemon.socket)}
    for _ in range(2):
        printed = subprocess.check_output(
            [sys.executable, "-c", program], env=environment, text=True
        )
        assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)
