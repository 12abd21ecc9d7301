"""What every op goes through: its data, its checks, the gate, the modes and the tape."""
