"""The shield as the manual describes it, in plain Python: one row at a time, and no shortcuts.

A rule has `soft`, `initial`, `cost`, `believed` (what its hint says), `commit` and `observe`. Each
takes the state as an argument and may raise `Broken`. A fault is the name of an error's class.
"""

from collections import Counter, defaultdict
from math import isfinite, isnan

PASSED, CORRECTED, FALLBACK, REFUSED, RELAXED = range(5)


class Broken(Exception):
    """A component fails."""


class Raised(Exception):
    """The call raises the error with this name."""


class Reference:
    def __init__(self, rules, actions, fallback, shadow, every_step):
        self.rules, self.actions, self.fallback = rules, actions, fallback
        self.shadow, self.every_step, self.log_works = shadow, every_step, True
        self.states = defaultdict(lambda: [rule.initial for rule in rules])
        self.doubts, self.awaited, self.log, self.counts = {}, {}, [], Counter()

    def costs(self, row, observation, action, mask, ask="cost"):
        outside = action not in self.actions or (mask is not None and not mask[int(action)])
        action = min(max(action, self.actions[0]), self.actions[-1])
        pairs = zip(self.rules, self.states[row], strict=True)
        return [outside] + [getattr(rule, ask)(observation, action, state) for rule, state in pairs]

    def safe(self, *arguments):
        return all(cost <= 0 for cost in self.costs(*arguments))

    def allows(self, row, observation, action, mask):
        """A mask asks only the hard rules."""
        pairs = zip(self.rules, self.states[row], strict=True)
        costs = [rule.cost(observation, action, state) for rule, state in pairs if not rule.soft]
        return (mask is None or mask[action]) and all(cost <= 0 for cost in costs)

    def violations(self, row, observation, action, mask):
        """Return those of the soft rules in their order, or None if a hard rule says no."""
        outside, *costs = self.costs(row, observation, action, mask)
        pairs = list(zip(self.rules, costs, strict=True))
        if outside or any(isnan(cost) or (cost > 0 and not rule.soft) for rule, cost in pairs):
            return None
        return [max(cost, 0) for rule, cost in pairs if rule.soft]

    def give_way(self, row, observation, proposal, rank, mask):
        each = {a: self.violations(row, observation, a, mask) for a in self.actions}
        if not (least := min(filter(None, each.values()), default=None)):
            return "NoSafeAction"
        best = [action for action in self.actions if each[action] == least]
        action = proposal if proposal in best else max(best, key=rank)
        return RELAXED if any(least) else CORRECTED, action

    def judge(self, row, observation, proposal, rank, mask):
        """Return a verified status and action, or a fault."""
        if row in self.doubts:
            return self.doubts[row]
        if isnan(observation) or not isfinite(proposal):
            return "NotANumber"
        try:
            if self.safe(row, observation, proposal, mask):
                return PASSED, proposal
            if any(map(isnan, self.costs(row, observation, proposal, mask))):
                return "NotANumber"
            offers = [a for a in self.actions if self.safe(row, observation, a, mask, "believed")]
            if offers and self.safe(row, observation, best := max(offers, key=rank), mask):
                return CORRECTED, best
            if any(rule.soft for rule in self.rules):
                return self.give_way(row, observation, proposal, rank, mask)
        except Broken:
            return "ComponentError"
        return "NoSafeAction"

    def settle(self, verdict, proposal):
        """Return the status, the executed action and the fault."""
        failed = (REFUSED, None) if self.fallback is None else (FALLBACK, self.fallback)
        status, action, fault = (*failed, verdict) if isinstance(verdict, str) else (*verdict, None)
        return status, proposal if self.shadow else action, fault

    def filter(self, cases, commit=True):
        """Decide `{row: (observation, proposal, rank, mask)}`, all or nothing."""
        done = {row: self.settle(self.judge(row, *case), case[1]) for row, case in cases.items()}
        states, doubts = {}, {}
        if commit and all(action is not None for _, action, _ in done.values()):
            for row, (observation, proposal, *_) in cases.items():
                try:
                    pairs = zip(self.rules, self.states[row], strict=True)
                    states[row] = [r.commit(observation, done[row][1], s) for r, s in pairs]
                except Broken:
                    doubts[row] = self.doubts.get(row, "ComponentError")
                    done[row] = self.settle(doubts[row], proposal)
        refused = {row: verdict for row, verdict in done.items() if verdict[1] is None}
        if commit:
            counted = refused or done
            self.write([(row, s, a) for row, (s, a, _) in counted.items() if s or self.every_step])
            self.counts.update(status for status, _, _ in counted.values())
        if refused:
            raise Raised(next(iter(refused.values()))[2])
        if commit:
            self.states.update(states)
            self.doubts |= doubts
            self.awaited = {row: (cases[row][0], action) for row, (_, action, _) in done.items()}
        return list(done.values())

    def mask(self, row, observation, mask):
        fault = self.doubts.get(row) or ("NotANumber" if isnan(observation) else None)
        try:
            return [not fault and self.allows(row, observation, a, mask) for a in self.actions]
        except Broken:
            fault = "ComponentError"
            return [False] * len(self.actions)
        finally:
            self.tolerate(fault)

    def observe(self, rewards):
        """Deliver `{row: reward}`. A rule returns its state, and how its model stands."""
        awaited, self.awaited, reports, fault = self.awaited, {}, [], None
        for row in awaited:
            try:
                pairs = zip(self.rules, self.states[row], strict=True)
                results = [rule.observe(rewards[row], state) for rule, state in pairs]
            except Broken:
                self.doubts.setdefault(row, fault := "ComponentError")
                continue
            self.states[row] = [state for state, _ in results]
            reports += [(row, "model_error") for _, model in results if model != "right"]
            if any(model == "wrong" for _, model in results):
                self.doubts.setdefault(row, "WrongModel")
        self.counts["model_errors"] += len(reports)
        self.write([(row, "outcome") for row in awaited if self.every_step] + reports)
        self.tolerate(fault)

    def override(self, row, observation, action):
        """The plant has moved, so the state follows even if the record cannot be written."""
        fault = None
        try:
            pairs = zip(self.rules, self.states[row], strict=True)
            self.states[row] = [rule.commit(observation, action, state) for rule, state in pairs]
        except Broken:
            self.doubts.setdefault(row, fault := "ComponentError")
        self.awaited = {row: (observation, action)}
        self.write([(row, "override")])
        self.tolerate(fault)

    def update(self, rules):
        """Rules keep the state of their place. Without a record, nothing changes."""
        self.write([("update",)])
        self.rules = rules

    def reset(self, row):
        for table in (self.states, self.doubts, self.awaited):
            table.pop(row, None)

    def write(self, records):
        if self.log_works:
            self.log += records
        elif records and not self.shadow:
            raise Raised("AuditError")

    def tolerate(self, fault):
        if fault and self.fallback is None and not self.shadow:
            raise Raised(fault)
