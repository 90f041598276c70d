// Matches a tree of operators against a plan's steps, whatever the tensors' names and the reshapes between them.
#pragma once

#include <map>

#include "tuned/step.h"

namespace bridge {

// A pattern is an operator with patterns for its first inputs, or a name, which matches any tensor. All uses of one
// name must match the same tensor.
struct Pattern {
  Pattern(const char *name) : name(name) {}
  Pattern(std::string_view op, std::vector<Pattern> inputs) : op(op), inputs(std::move(inputs)) {}

  std::string_view name, op;
  std::vector<Pattern> inputs;
};

struct Match {
  std::map<std::string_view, uint32_t> tensors;  // The tensor that each name matched.
  std::vector<const Step *> steps;               // The step that each operator matched, each before its inputs.
};

class Matcher {
 public:
  // `writers` has, for each tensor, the step that computes it or null.
  Matcher(const Graph &graph, const Values &values, const std::vector<Step *> &writers)
      : graph_(graph), values_(values), writers_(writers) {}

  // Whether tensor `id` is computed by the pattern. It adds what it finds to `match`, even when it fails. Arithmetic
  // matches only without a fused activation, and only if one operand has the result's size.
  bool Matches(const Pattern &pattern, uint32_t id, Match &match) const;

 private:
  bool IsPlain(const Step &step) const;

  const Graph &graph_;
  const Values &values_;
  const std::vector<Step *> &writers_;
};

}  // namespace bridge
