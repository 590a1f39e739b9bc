autotune:
  bayes_opt_max_samples: 19
  enabled: true
  gaussian_process_noise: 0.5
  log_file: autotune_log_file.out
  steps_per_sample: 6
  warmup_samples: 5
controller: gloo
grace_seconds: 99
library_options:
  gloo_timeout_seconds: 24
  mpi_threads_disable: true
  num_nccl_streams: 22
  thread_affinity: 23
logging:
  check_finite: true
  level: ERROR
  with_timestamp: true
params:
  cache_capacity: 2
  cycle_time_ms: 15
  fusion_threshold_mb: 1
  hierarchical_allgather: true
  hierarchical_allreduce: true
  torus_allreduce: true
stall_check:
  enabled: true
  shutdown_time_seconds: 11
  warning_time_seconds: 10
timeline:
  filename: timeline_filename.out
  mark_cycles: true
