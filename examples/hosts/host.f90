! Trains through the C interface. Prints the last loss, its gradient's norm, and the seconds.
program host
  use interfaces
  implicit none
  type(c_ptr) :: world, plugin, items, loss
  type(lockstep_result) :: outcome
  integer(c_int) :: rank, ranks, gpu, stopping
  integer(c_int64_t) :: last_step, steps, epoch, samples
  real(c_double) :: start, own, mean = 0
  character(4096) :: folder, argument

  if (command_argument_count() /= 2) error stop 'usage: host_fortran FOLDER STEPS'
  call get_command_argument(1, folder)
  call get_command_argument(2, argument)
  read (argument, *) last_step

  ! Attach.
  call check(lockstep_world_open(binding_version(), world))
  call check(lockstep_world_place(world, rank, ranks, gpu))
  call binding_start(gpu)
  call check(lockstep_open(world, plugin))
  call check(lockstep_add_tensor(plugin, c('in.weight'), binding_tensor(0), 0))
  call check(lockstep_add_tensor(plugin, c('out.weight'), binding_tensor(1), 0))
  call check(lockstep_add_tensor(plugin, c('out.bias'), binding_tensor(2), 1))
  call check(lockstep_add_tensor(plugin, c('in.mean'), binding_tensor(3), lockstep_buffer))
  call check(lockstep_attach(plugin, c('{"opt_level": "O2", "max_grad_norm": 1, "optimizer": "AdamW", &
                                       &"groups": [{"lr": 1e-3}, {"lr": 1e-2, "weight_decay": 0}]}')))
  call check(lockstep_add_sampler(plugin, c('{"dataset_size": 1000, "global_batch_size": 111}')))
  call check(lockstep_resume(plugin, c(folder)))
  call check(lockstep_rescue_to(plugin, c(folder)))

  ! Train.
  start = binding_seconds()
  do
    call check(lockstep_progress(plugin, steps, epoch, stopping))
    if (stopping /= 0 .or. steps >= last_step) exit
    call check(lockstep_next_batch(plugin, items, samples))
    if (samples < 0) cycle
    own = 0
    if (samples > 0) then
      call check(lockstep_begin_forward(plugin))
      loss = binding_loss(items, samples)
      call check(lockstep_end_forward(plugin))
      call check(lockstep_backward(plugin, loss, samples))
      own = binding_value(loss)
    end if
    call check(lockstep_set_lr(plugin, 0, 0.1d0/real(100 + steps, c_double)))
    call check(lockstep_step(plugin))
    call check(lockstep_step_result(plugin, outcome))
    call check(lockstep_world_mean(world, c('loss'), own, samples, mean))
  end do
  if (rank == 0) print '(f11.9, 1x, f11.9, 1x, f0.3)', mean, outcome%grad_norm, binding_seconds() - start
  call check(lockstep_save(plugin, c(folder), c('{}')))
  call check(lockstep_close(plugin))
  call check(lockstep_world_close(world))
end program
