# Start it on each machine with that machine's --machine_rank, and the first one's --main_process_ip.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'  # the package then takes bf16 where the hardware has it
