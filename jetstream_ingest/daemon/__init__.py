"""The daemon: leadership, the recorder, the warehouse service, and their health."""
