"""Starting ranks: on this machine, on an emulated cluster, and under Slurm."""
