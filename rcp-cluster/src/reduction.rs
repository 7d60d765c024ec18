//! The arithmetic of reductions and atomic operations, on bytes of any alignment.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Refusal;

/// How two values combine. Integers wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
#[non_exhaustive]
pub enum Op {
    Sum,
    Product,
    Min,
    Max,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    BitAnd,
    BitOr,
    BitXor,
}

/// What an atomic operation does to each element of its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Combines it with the operand.
    Reduce(Op),
    /// Nothing. It has no operand.
    Read,
    /// Replaces it with the operand.
    Write,
    /// The same, if a second operand compares so with it.
    SwapIf(Comparison),
    /// Replaces those of its bits that are set in a second operand.
    MaskedSwap,
}

/// How the second operand must compare with the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

/// A number that reductions and atomic operations take.
pub trait Element: FromBytes + IntoBytes + Immutable + Copy {
    /// The same as a value.
    const DATATYPE: Datatype;
}

trait Number: Element + PartialOrd + Default {
    const ONE: Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! datatypes {
    ($($variant:ident $type:ident $plus:path, $times:path;)*) => {
        /// The type of the elements in a buffer.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[allow(missing_docs, reason = "they are Rust's types")]
        #[non_exhaustive]
        pub enum Datatype {
            $($variant),*
        }

        impl Datatype {
            /// The bytes of one element.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }

            fn arithmetic(self) -> (Combine, SwapIf) {
                match self {
                    $(Self::$variant => (combine::<$type>, swap_if::<$type>)),*
                }
            }
        }

        $(impl Element for $type {
            const DATATYPE: Datatype = Datatype::$variant;
        }

        impl Number for $type {
            const ONE: Self = 1 as $type;

            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        })*
    };
}

datatypes! {
    I8 i8 i8::wrapping_add, i8::wrapping_mul;
    U8 u8 u8::wrapping_add, u8::wrapping_mul;
    I16 i16 i16::wrapping_add, i16::wrapping_mul;
    U16 u16 u16::wrapping_add, u16::wrapping_mul;
    I32 i32 i32::wrapping_add, i32::wrapping_mul;
    U32 u32 u32::wrapping_add, u32::wrapping_mul;
    I64 i64 i64::wrapping_add, i64::wrapping_mul;
    U64 u64 u64::wrapping_add, u64::wrapping_mul;
    F32 f32 std::ops::Add::add, std::ops::Mul::mul;
    F64 f64 std::ops::Add::add, std::ops::Mul::mul;
}

type Combine = fn(Op, &mut [u8], &[u8]);
type SwapIf = fn(Comparison, &mut [u8], &[u8], &[u8]);

impl AtomicOp {
    /// Whether it is defined for that type. Those on bits are not for floating point.
    pub fn suits(self, datatype: Datatype) -> bool {
        let is_on_bits =
            matches!(self, Self::MaskedSwap | Self::Reduce(Op::BitAnd | Op::BitOr | Op::BitXor));
        !is_on_bits || !matches!(datatype, Datatype::F32 | Datatype::F64)
    }

    /// `operands` has one buffer of the target's length for each operand, back to back.
    pub(crate) fn apply(
        self,
        datatype: Datatype,
        target: &mut [u8],
        operands: &[u8],
    ) -> Result<(), Refusal> {
        let count = match self {
            Self::Read => 0,
            Self::Reduce(_) | Self::Write => 1,
            Self::SwapIf(_) | Self::MaskedSwap => 2,
        };
        let fits =
            target.len().is_multiple_of(datatype.size()) && operands.len() == count * target.len();
        if !fits || !self.suits(datatype) {
            return Err(Refusal::BadOperation);
        }
        let (first, second) = operands.split_at(target.len().min(operands.len()));
        let (combine, swap_if) = datatype.arithmetic();
        match self {
            Self::Read => {}
            Self::Write => target.copy_from_slice(first),
            Self::Reduce(op) => combine(op, target, first),
            Self::SwapIf(comparison) => swap_if(comparison, target, first, second),
            Self::MaskedSwap => {
                for (byte, (new, mask)) in target.iter_mut().zip(first.iter().zip(second)) {
                    *byte = new & mask | *byte & !mask;
                }
            }
        }
        Ok(())
    }
}

fn read<T: Element>(bytes: &[u8]) -> T {
    T::read_from_bytes(bytes).expect("it is one element long")
}

/// Each operation has a loop of its own, which the compiler can vectorize.
fn update<T: Element>(target: &mut [u8], operand: &[u8], change: impl Fn(T, T) -> T) {
    let pairs = target.chunks_exact_mut(size_of::<T>()).zip(operand.chunks_exact(size_of::<T>()));
    pairs.for_each(|(own, other)| own.copy_from_slice(change(read(own), read(other)).as_bytes()));
}

fn combine<T: Number>(op: Op, target: &mut [u8], operand: &[u8]) {
    let is_set = |value: T| value != T::default();
    let flag = |is_true| if is_true { T::ONE } else { T::default() };
    match op {
        Op::Sum => update(target, operand, T::plus),
        Op::Product => update(target, operand, T::times),
        Op::Min => update(target, operand, |a: T, b| if b < a { b } else { a }),
        Op::Max => update(target, operand, |a: T, b| if b > a { b } else { a }),
        Op::LogicalAnd => update(target, operand, |a, b| flag(is_set(a) && is_set(b))),
        Op::LogicalOr => update(target, operand, |a, b| flag(is_set(a) || is_set(b))),
        Op::LogicalXor => update(target, operand, |a, b| flag(is_set(a) != is_set(b))),
        Op::BitAnd => update(target, operand, |a: u8, b| a & b),
        Op::BitOr => update(target, operand, |a: u8, b| a | b),
        Op::BitXor => update(target, operand, |a: u8, b| a ^ b),
    }
}

fn swap_if<T: Number>(comparison: Comparison, target: &mut [u8], new: &[u8], compared: &[u8]) {
    let size = size_of::<T>();
    let operands = new.chunks_exact(size).zip(compared.chunks_exact(size));
    for (own, (new, compared)) in target.chunks_exact_mut(size).zip(operands) {
        let holds: fn(&T, &T) -> bool = match comparison {
            Comparison::Equal => T::eq,
            Comparison::NotEqual => T::ne,
            Comparison::Less => T::lt,
            Comparison::LessOrEqual => T::le,
            Comparison::Greater => T::gt,
            Comparison::GreaterOrEqual => T::ge,
        };
        if holds(&read(compared), &read(own)) {
            own.copy_from_slice(new);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applied<T: Element>(
        op: AtomicOp,
        mut target: [T; 2],
        operands: &[T],
    ) -> Result<[T; 2], Refusal> {
        op.apply(T::DATATYPE, target.as_mut_bytes(), operands.as_bytes()).map(|()| target)
    }

    #[test]
    fn each_element_is_combined_with_its_operand() {
        for (op, expected) in [
            (Op::Sum, [i16::MIN + 1, -3]),
            (Op::Product, [-2, 0]),
            (Op::Min, [2, -3]),
            (Op::Max, [i16::MAX, 0]),
            (Op::LogicalAnd, [1, 0]),
            (Op::LogicalOr, [1, 1]),
            (Op::LogicalXor, [0, 1]),
            (Op::BitXor, [i16::MAX - 2, -3]),
        ] {
            assert_eq!(
                applied(AtomicOp::Reduce(op), [i16::MAX, 0], &[2, -3]),
                Ok(expected),
                "{op:?}"
            );
        }
    }

    #[test]
    fn swaps_change_only_what_their_second_operand_selects() {
        let swap = AtomicOp::SwapIf(Comparison::Less);
        assert_eq!(applied(swap, [1.0, 5.0], &[8.0, 9.0, 3.0, 3.0]), Ok([1.0, 9.0]));
        assert_eq!(applied(AtomicOp::MaskedSwap, [0xab_u8, 1], &[0xcd, 2, 0x0f, 0]), Ok([0xad, 1]));
    }

    #[test]
    fn operands_of_the_wrong_length_or_type_are_refused() {
        assert_eq!(applied(AtomicOp::Write, [1, 2], &[3]), Err(Refusal::BadOperation));
        let on_bits = applied(AtomicOp::Reduce(Op::BitOr), [1.0, 2.0], &[3.0, 4.0]);
        assert_eq!(on_bits, Err(Refusal::BadOperation));
    }
}
