#pragma once

// Note [Widening]
//
// Autocast has lists of operators, and leaves the others alone. With fp32 weights those run in
// fp32. With half ones many refuse: mv() a half matrix beside an fp32 vector, or slogdet() any half
// matrix. No list of them would hold for every device and version. So a dispatcher fallback lets
// each operator try, and calls one that throws again with fp32 arguments. Under autocast to fp32
// it widens them at once.

namespace lockstep::amp::detail {

/// For this thread, and for the backward passes that it starts.
bool is_widening();
void set_widening(bool on);

}  // namespace lockstep::amp::detail
