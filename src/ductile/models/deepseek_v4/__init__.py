"""The parts of DeepSeek-V4 that other models lack: hyper-connections and the indexers of sparse attention."""
