from hvdp.launch.hosts.lists import HostInfo, SlotInfo, get_host_assignments, parse_hosts

__all__ = ["HostInfo", "SlotInfo", "get_host_assignments", "parse_hosts"]
