"""Run one of `doctor`'s checks, and read its findings."""

from queue_service.tools.doctor.findings import collect


async def examine(findings):
    return await collect("check", findings, 60)


def said(findings, status):
    """The messages and remedies of the findings with one status, by check."""
    texts = {}
    for each in findings:
        if each.status == status:
            texts[each.check] = f"{texts.get(each.check, '')}{each.message} {each.remedy}\n"
    return texts
