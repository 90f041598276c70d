// Finding a composition of operators among a plan's steps, whatever their names and the reshapes between them.
#pragma once

#include <map>

#include "tuned/step.h"

namespace bridge {

// An operator with its first inputs, or any tensor. Tensors that are given one name must be the same.
struct Pattern {
  Pattern(const char *name) : name(name) {}
  Pattern(std::string_view op, std::vector<Pattern> inputs) : op(op), inputs(std::move(inputs)) {}

  std::string_view name, op;
  std::vector<Pattern> inputs;
};

struct Match {
  std::map<std::string_view, uint32_t> tensors;
  std::vector<const Step *> steps;
};

class Matcher {
 public:
  Matcher(const Graph &graph, const Values &values, const std::vector<Step *> &writers)
      : graph_(graph), values_(values), writers_(writers) {}

  // Adds to `match`. Arithmetic matches only without an activation, and only if one operand has the result's size.
  bool Matches(const Pattern &pattern, uint32_t id, Match &match) const;

 private:
  bool IsPlain(const Step &step) const;

  const Graph &graph_;
  const Values &values_;
  const std::vector<Step *> &writers_;
};

}  // namespace bridge
