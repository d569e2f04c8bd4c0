import os

collect_ignore = [] if "RIG_DEVICE" in os.environ else ["inside"]
