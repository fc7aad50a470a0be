"""Long runs of a real gateway: kills, a full disk, and a soak. They use the benchmark's mock."""
