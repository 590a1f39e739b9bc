from hvdp.control.environment import get_env_rank_and_size

__all__ = ["get_env_rank_and_size"]
