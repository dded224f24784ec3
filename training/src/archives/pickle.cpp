#include "archives/pickle.h"

#include <torch/csrc/jit/serialization/pickler.h>

#include <unordered_map>

#include "archives/byte_reader.h"

namespace lockstep::detail {

const Pickled& parse_pickle(std::string_view bytes, std::deque<Pickled>& nodes) {
  using enum torch::jit::PickleOpCode;
  using Kind = Pickled::Kind;
  constexpr std::size_t kMostValues = 16'000'000;
  ByteReader in{bytes};
  std::vector<Pickled*> stack;
  std::vector<std::size_t> marks;
  std::unordered_map<std::uint32_t, Pickled*> memo;
  const auto push = [&](Pickled node) { stack.push_back(&nodes.emplace_back(std::move(node))); };
  const auto top = [&] {
    require_well_formed(!stack.empty());
    return stack.back();
  };
  const auto pop = [&](std::size_t count) {
    require_well_formed(count <= stack.size());
    std::vector<const Pickled*> items(stack.end() - static_cast<std::ptrdiff_t>(count),
                                      stack.end());
    stack.resize(stack.size() - count);
    return items;
  };
  const auto since_mark = [&] {
    require_well_formed(!marks.empty());
    const std::size_t count = stack.size() - marks.back();
    marks.pop_back();
    return count;
  };
  const auto append = [&](const std::vector<const Pickled*>& items) {
    top()->items.insert(top()->items.end(), items.begin(), items.end());
  };
  const auto recall = [&](std::uint32_t key) {
    require_well_formed(memo.contains(key));
    stack.push_back(memo[key]);
  };

  for (std::size_t count = 0; count < kMostValues; ++count) {
    switch (const auto code = in.number<torch::jit::PickleOpCode>(); code) {
      case PROTO:
        in.take(1);
        break;
      case STOP:
        return *top();
      case MARK:
        marks.push_back(stack.size());
        break;
      case BINPUT:
        memo[in.number<std::uint8_t>()] = top();
        break;
      case LONG_BINPUT:
        memo[in.number<std::uint32_t>()] = top();
        break;
      case BINGET:
        recall(in.number<std::uint8_t>());
        break;
      case LONG_BINGET:
        recall(in.number<std::uint32_t>());
        break;
      case NONE:
        push({});
        break;
      case NEWTRUE:
      case NEWFALSE:
        push({Kind::flag, code == NEWTRUE ? 1 : 0});
        break;
      case BININT1:
        push({Kind::whole, in.number<std::uint8_t>()});
        break;
      case BININT2:
        push({Kind::whole, in.number<std::uint16_t>()});
        break;
      case BININT:
        push({Kind::whole, in.number<std::int32_t>()});
        break;
      case LONG1:
        require_well_formed(in.number<std::uint8_t>() == sizeof(std::int64_t));
        push({Kind::whole, in.number<std::int64_t>()});
        break;
      case BINFLOAT:
        push(
            {Kind::real, static_cast<std::int64_t>(__builtin_bswap64(in.number<std::uint64_t>()))});
        break;
      case BINUNICODE:
        push({.kind = Kind::text, .text = in.take(in.number<std::uint32_t>())});
        break;
      case GLOBAL:
        push({.kind = Kind::global, .text = in.take(in.rest.find('\n', in.rest.find('\n') + 1))});
        in.take(1);
        break;
      case EMPTY_TUPLE:
        push({Kind::tuple});
        break;
      case TUPLE1:
        push({.kind = Kind::tuple, .items = pop(1)});
        break;
      case TUPLE2:
        push({.kind = Kind::tuple, .items = pop(2)});
        break;
      case TUPLE3:
        push({.kind = Kind::tuple, .items = pop(3)});
        break;
      case TUPLE:
        push({.kind = Kind::tuple, .items = pop(since_mark())});
        break;
      case EMPTY_LIST:
        push({Kind::list});
        break;
      case EMPTY_DICT:
        push({Kind::dict});
        break;
      case APPENDS:
      case SETITEMS:
        append(pop(since_mark()));
        break;
      case BINPERSID:
        push({.kind = Kind::storage, .items = pop(1)});
        break;
      case REDUCE:
        push({.kind = Kind::call, .items = pop(2)});
        break;
      case NEWOBJ:
        push({.kind = Kind::object, .items = {pop(2)[0]}});
        break;
      case BUILD:
        append(pop(1));
        break;
      default:
        require_well_formed(false);
    }
  }
  throw CheckpointError("its archive is over the limit of 16,000,000 opcodes");
}

}  // namespace lockstep::detail
