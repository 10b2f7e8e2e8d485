"""What GPU back ends share: schedules, their cost model, and the IR that they print."""
