"""The machine: devices, memory, launchers, signals and the watchdog."""
