logging:
  hide_timestamp: true
