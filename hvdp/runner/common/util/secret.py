from hvdp.control.net.wire import make_secret as make_secret_key

__all__ = ["make_secret_key"]
