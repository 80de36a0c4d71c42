"""The status of a policy's step. The firmware's header has the same numbers."""

from enum import IntEnum


class PolicyStatus(IntEnum):
    """Whether the last `Policy.step` was sound and, if not, why."""

    SOUND = 0
    BRIDGED = 1  # A reading was lost or impossible, and the model's prediction took its place.
    NO_READING = 2  # That cannot go on, so the action is the safe one.
    OUTSIDE_DATA = 3  # The readings are far from the data.
    UNREACHABLE = 4  # The setpoint is out of reach, so it heads for the nearest point that is not.
    # 5 is the firmware's BAD_SETPOINT, which is an InputError here.
    PAST_LIMIT = 6  # A reading is beyond one of `objective.limits`.
    PLANT_CHANGED = 7  # The plant no longer answers as it did in the data.
    NO_RESPONSE = 8  # A reading does not answer the actions, or an actuator does not follow them.
