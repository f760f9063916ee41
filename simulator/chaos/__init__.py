"""Real agent processes and a real log under real faults: what `roomlog chaos` runs."""
