! The functions of <lockstep/c_api.h> and of binding.h that host.f90 calls.
module interfaces
  use, intrinsic :: iso_c_binding
  implicit none

  integer(c_int), parameter :: lockstep_buffer = -1
  type, bind(c) :: lockstep_result
    real(c_double) :: grad_norm = 0, loss_scale = 0
    integer(c_int) :: applied = 0, skipped = 0
  end type

  interface
    type(c_ptr) function lockstep_error() bind(c)
      import
    end function
    integer(c_int) function lockstep_world_open(version, world) bind(c)
      import
      type(c_ptr), value :: version
      type(c_ptr) :: world
    end function
    integer(c_int) function lockstep_world_close(world) bind(c)
      import
      type(c_ptr) :: world
    end function
    integer(c_int) function lockstep_world_place(world, rank, ranks, gpu) bind(c)
      import
      type(c_ptr), value :: world
      integer(c_int) :: rank, ranks, gpu
    end function
    integer(c_int) function lockstep_world_mean(world, name, own, items, mean) bind(c)
      import
      type(c_ptr), value :: world
      character(c_char) :: name(*)
      real(c_double), value :: own
      integer(c_int64_t), value :: items
      real(c_double) :: mean
    end function
    integer(c_int) function lockstep_open(world, plugin) bind(c)
      import
      type(c_ptr), value :: world
      type(c_ptr) :: plugin
    end function
    integer(c_int) function lockstep_add_tensor(plugin, name, tensor, group) bind(c)
      import
      type(c_ptr), value :: plugin, tensor
      character(c_char) :: name(*)
      integer(c_int), value :: group
    end function
    integer(c_int) function lockstep_attach(plugin, options) bind(c)
      import
      type(c_ptr), value :: plugin
      character(c_char) :: options(*)
    end function
    integer(c_int) function lockstep_close(plugin) bind(c)
      import
      type(c_ptr) :: plugin
    end function
    integer(c_int) function lockstep_begin_forward(plugin) bind(c)
      import
      type(c_ptr), value :: plugin
    end function
    integer(c_int) function lockstep_end_forward(plugin) bind(c)
      import
      type(c_ptr), value :: plugin
    end function
    integer(c_int) function lockstep_backward(plugin, loss, samples) bind(c)
      import
      type(c_ptr), value :: plugin, loss
      integer(c_int64_t), value :: samples
    end function
    integer(c_int) function lockstep_step(plugin) bind(c)
      import
      type(c_ptr), value :: plugin
    end function
    integer(c_int) function lockstep_step_result(plugin, outcome) bind(c)
      import
      type(c_ptr), value :: plugin
      type(lockstep_result) :: outcome
    end function
    integer(c_int) function lockstep_progress(plugin, steps, epoch, stopping) bind(c)
      import
      type(c_ptr), value :: plugin
      integer(c_int64_t) :: steps, epoch
      integer(c_int) :: stopping
    end function
    integer(c_int) function lockstep_set_lr(plugin, group, rate) bind(c)
      import
      type(c_ptr), value :: plugin
      integer(c_int), value :: group
      real(c_double), value :: rate
    end function
    integer(c_int) function lockstep_add_sampler(plugin, options) bind(c)
      import
      type(c_ptr), value :: plugin
      character(c_char) :: options(*)
    end function
    integer(c_int) function lockstep_next_batch(plugin, items, samples) bind(c)
      import
      type(c_ptr), value :: plugin
      type(c_ptr) :: items
      integer(c_int64_t) :: samples
    end function
    integer(c_int) function lockstep_save(plugin, root, options) bind(c)
      import
      type(c_ptr), value :: plugin
      character(c_char) :: root(*), options(*)
    end function
    integer(c_int) function lockstep_resume(plugin, root) bind(c)
      import
      type(c_ptr), value :: plugin
      character(c_char) :: root(*)
    end function
    integer(c_int) function lockstep_rescue_to(plugin, root) bind(c)
      import
      type(c_ptr), value :: plugin
      character(c_char) :: root(*)
    end function
    integer(c_int) function puts(text) bind(c)
      import
      type(c_ptr), value :: text
    end function

    type(c_ptr) function binding_version() bind(c)
      import
    end function
    subroutine binding_start(gpu) bind(c)
      import
      integer(c_int), value :: gpu
    end subroutine
    type(c_ptr) function binding_tensor(number) bind(c)
      import
      integer(c_int), value :: number
    end function
    type(c_ptr) function binding_loss(items, samples) bind(c)
      import
      type(c_ptr), value :: items
      integer(c_int64_t), value :: samples
    end function
    real(c_double) function binding_value(tensor) bind(c)
      import
      type(c_ptr), value :: tensor
    end function
    real(c_double) function binding_seconds() bind(c)
      import
    end function
  end interface

contains

  subroutine check(code)
    integer(c_int), intent(in) :: code
    integer(c_int) :: written
    if (code == 0) return
    written = puts(lockstep_error())
    error stop 1
  end subroutine

  function c(text)
    character(*), intent(in) :: text
    character(:), allocatable :: c
    c = trim(text)//c_null_char
  end function
end module
