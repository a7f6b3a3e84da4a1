# One process for each GPU of a machine. On a machine with no GPU, the processes share its cores.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2  # or pass --num_processes
mixed_precision: 'no'  # the package then takes bf16 where the hardware has it
