"""Starting ranks: `horovodrun`, `hvdp run` and `run()`."""
