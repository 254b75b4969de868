class Unavailable(Exception):
    """Why a back end cannot serve a call. If an install would cure that, the message names it."""

    def __init__(self, reason: str, *, curable: bool = False) -> None:
        super().__init__(reason)
        self.curable = curable
